"""What can be learnt of a user's script by reading it. The parent never runs it."""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.files import digest, read_bytes, user_path
from veribench.core.schema import Mode

PRELOADABLE = {"numpy", "onnxruntime", "timm", "torch", "torchvision", "transformers", "diffusers"}
INHERITED = {"KernelHarness": "kernels", "GenerationHarness": "text_generation"}
MAX_FILES = 200
MAX_BYTES = 20_000_000


@dataclass(frozen=True)
class Script:
    path: Path
    frameworks: list[str]  # none for a script that imports no runtime
    use_case: str
    mode: Mode
    imports: list[str]
    prepares: bool
    digest: str  # of its code and its neighbours'


def inspect_script(name: str) -> Script:
    path = user_path(name).absolute()
    try:
        tree = ast.parse(read_bytes(path, MAX_BYTES), str(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"the script {name} is not valid Python: {error}.") from error
    trees = _with_neighbours(tree, path.parent)
    nodes = [node for each in trees for node in ast.walk(each)]
    modules = {module for node in nodes for module in _imported(node)}
    roots = {module.partition(".")[0] for module in modules}
    classes = _lineage(tree, [node for node in nodes if isinstance(node, ast.ClassDef)])
    bases = [ast.unparse(base) for node in classes for base in node.bases]
    used = {"onnx": "onnxruntime" in roots, "pytorch": roots & (PRELOADABLE - {"numpy", "onnxruntime"})}
    return Script(
        path=path,
        digest=digest(list(map(ast.dump, trees))),
        frameworks=[name for name, found in used.items() if found],
        use_case=next(
            _use_cases(classes),
            next((case for end, case in INHERITED.items() if any(b.endswith(end) for b in bases)), "custom"),
        ),
        mode="training" if any(base.endswith("TrainingHarness") for base in bases) else "inference",
        imports=_leading_imports(tree, path.parent),
        prepares=any(isinstance(node, ast.FunctionDef) and node.name == "prepare" for node in nodes)
        or any(module.startswith("veribench.benchmarks") for module in modules),
    )


def _lineage(tree: ast.Module, classes: list[ast.ClassDef]) -> list[ast.ClassDef]:
    """The class handed to run_main, then its ancestors. All the classes, if that one is not to be told."""
    calls = [
        node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("run_main")
    ]
    by_name = {node.name: node for node in reversed(classes)}
    wanted, found = [call.args[0] for call in calls if call.args][:1], []
    for expression in wanted:
        if node := by_name.pop(ast.unparse(expression).rpartition(".")[2], None):
            found.append(node)
            wanted += node.bases
    return found or classes


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []


def _neighbour(module: str, folder: Path) -> Path | None:
    base = folder.joinpath(*module.split("."))
    return next((path for path in (base.with_suffix(".py"), base / "__init__.py") if path.is_file()), None)


def _with_neighbours(tree: ast.Module, folder: Path) -> list[ast.Module]:
    """The script, and the modules beside it that it imports."""
    trees = [tree]
    seen: set[Path] = set()
    for current in trees:
        for module in (module for node in ast.walk(current) for module in _imported(node)):
            path = _neighbour(module, folder)
            if path and path not in seen and len(seen) < MAX_FILES:
                seen.add(path)
                try:
                    trees.append(ast.parse(path.read_bytes()))
                except (OSError, SyntaxError, ValueError):
                    continue  # the worker will report it, with a traceback
    return trees


def _use_cases(classes: list[ast.ClassDef]) -> Iterator[str]:
    for statement in (statement for node in classes for statement in node.body):
        match statement:
            case ast.Assign([ast.Name("use_case")], ast.Constant(str(name))):
                yield name
            case ast.AnnAssign(ast.Name("use_case"), _, ast.Constant(str(name))):
                yield name


def _leading_imports(tree: ast.Module, folder: Path) -> list[str]:
    """Libraries imported before any of the user's code runs, which might have set their variables."""
    found: list[str] = []
    for statement in tree.body[1:] if ast.get_docstring(tree) is not None else tree.body:
        roots = [module.partition(".")[0] for module in _imported(statement)]
        harmless = PRELOADABLE | sys.stdlib_module_names | {"veribench"}
        if not roots or any(root not in harmless or _neighbour(root, folder) for root in roots):
            break
        found += [root for root in roots if root in PRELOADABLE]
    return list(dict.fromkeys(found))
