"""Lists the public interface of the Veribench that is imported: python tests/interface.py > FILE

A line is `module`, `module:name` or `module:Class.member`, followed by the parameters of whatever is called.
A parameter that may be left out ends in `=`.
"""

import ast
import importlib
import inspect
from pathlib import Path

import veribench

from pydantic import BaseModel

PACKAGES = ("benchmarks", "core", "data", "utils")


def modules():
    root = Path(veribench.__file__).parent
    for path in sorted([*root.glob("*.py"), *(path for name in PACKAGES for path in (root / name).rglob("*.py"))]):
        yield ".".join(["veribench", *path.relative_to(root).with_suffix("").parts]).removesuffix(".__init__"), path


def defined_in(body):
    """Public names, each with the body that it has if it is a class."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names = [node.name]
        else:
            targets = getattr(node, "targets", [node.target] if isinstance(node, ast.AnnAssign) else [])
            names = [target.id for target in targets if isinstance(target, ast.Name)]
        inside = node.body if isinstance(node, ast.ClassDef) else []
        yield from ((name, inside) for name in names if not name.startswith("_"))


def members(cls):
    """Also the fields that only instances have."""
    annotated = {name for base in cls.__mro__ for name in inspect.get_annotations(base)}
    return annotated | set(dir(cls))


def parameters(thing):
    if inspect.isclass(thing) and issubclass(thing, BaseModel):
        return ["*", *(name if field.is_required() else f"{name}=" for name, field in thing.model_fields.items())]
    if inspect.isclass(thing) and not inspect.isfunction(thing.__init__) and not hasattr(thing, "_fields"):
        return None
    if not (inspect.isclass(thing) or inspect.isroutine(inspect.unwrap(thing))):
        return None
    words = []
    for each in inspect.signature(thing).parameters.values():
        if each.kind == each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + each.name + ("" if each.default is each.empty else "="))
    return words


def line(name, thing):
    words = parameters(thing) if callable(thing) else None
    return name if words is None else f"{name}({' '.join(words)})"


if __name__ == "__main__":
    for module_name, path in modules():
        print(module_name)
        module = importlib.import_module(module_name)
        for name, inside in dict(defined_in(ast.parse(path.read_bytes()).body)).items():
            print(line(f"{module_name}:{name}", thing := getattr(module, name)))
            for member in dict(defined_in(inside)):
                if not (issubclass(thing, BaseModel) and member in (*thing.model_fields, "model_config")):
                    print(line(f"{module_name}:{name}.{member}", getattr(thing, member, None)))
