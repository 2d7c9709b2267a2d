"""Describes a user's benchmark script by parsing it. The parent process never runs it."""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.files import digest, read_bytes, user_path
from veribench.core.schema import Mode

PRELOADABLE = {"numpy", "onnxruntime", "timm", "torch", "torchvision", "transformers", "diffusers"}
USE_CASE_BY_BASE_CLASS = {"KernelHarness": "kernels", "GenerationHarness": "text_generation"}
MAX_FILES = 200
MAX_BYTES = 20_000_000


@dataclass(frozen=True)
class Script:
    """What parsing a user's script shows of it."""

    path: Path
    frameworks: list[str]  # empty for a script that imports no runtime
    use_case: str
    mode: Mode
    imports: list[str]  # the libraries that a fork template may preload
    prepares: bool  # It may have a prepare() step.
    digest: str  # of its code, and of the modules in its folder that it imports


def inspect_script(name: str) -> Script:
    """Return the description of the script at a path. Raise UsageError if it is not valid Python."""
    path = user_path(name).absolute()
    try:
        tree = ast.parse(read_bytes(path, MAX_BYTES), str(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"the script {name} is not valid Python: {error}.") from error
    trees = _with_local_modules(tree, path.parent)
    nodes = [node for module_tree in trees for node in ast.walk(module_tree)]
    modules = {module for node in nodes for module in _imported_modules(node)}
    roots = {module.partition(".")[0] for module in modules}
    classes = _benchmark_classes(tree, [node for node in nodes if isinstance(node, ast.ClassDef)])
    bases = [ast.unparse(base) for node in classes for base in node.bases]
    used = {"onnx": "onnxruntime" in roots, "pytorch": roots & (PRELOADABLE - {"numpy", "onnxruntime"})}
    inherited = (
        case for ending, case in USE_CASE_BY_BASE_CLASS.items() if any(base.endswith(ending) for base in bases)
    )
    defines_prepare = any(isinstance(node, ast.FunctionDef) and node.name == "prepare" for node in nodes)
    return Script(
        path=path,
        digest=digest(list(map(ast.dump, trees))),
        frameworks=[name for name, is_used in used.items() if is_used],
        use_case=next(_use_cases(classes), next(inherited, "custom")),
        mode="training" if any(base.endswith("TrainingHarness") for base in bases) else "inference",
        imports=_leading_imports(tree, path.parent),
        prepares=defines_prepare or any(module.startswith("veribench.benchmarks") for module in modules),
    )


def _benchmark_classes(tree: ast.Module, classes: list[ast.ClassDef]) -> list[ast.ClassDef]:
    """Return the class that is passed to `run_main` and then its ancestors, or all the classes if that is unclear."""
    calls = [
        node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("run_main")
    ]
    by_name = {node.name: node for node in reversed(classes)}
    pending, lineage = [call.args[0] for call in calls if call.args][:1], []
    for expression in pending:
        if node := by_name.pop(ast.unparse(expression).rpartition(".")[2], None):
            lineage.append(node)
            pending += node.bases
    return lineage or classes


def _imported_modules(node: ast.AST) -> list[str]:
    """Return the modules that an import statement names. Relative imports and other nodes give none."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []


def _local_module(module: str, folder: Path) -> Path | None:
    """Return the file of a module that is in the script's folder, if it is."""
    base = folder.joinpath(*module.split("."))
    return next((path for path in (base.with_suffix(".py"), base / "__init__.py") if path.is_file()), None)


def _with_local_modules(tree: ast.Module, folder: Path) -> list[ast.Module]:
    """Return the syntax trees of the script and of the modules in its folder that it imports."""
    trees = [tree]
    seen: set[Path] = set()
    for current in trees:
        for module in (module for node in ast.walk(current) for module in _imported_modules(node)):
            path = _local_module(module, folder)
            if path and path not in seen and len(seen) < MAX_FILES:
                seen.add(path)
                try:
                    trees.append(ast.parse(path.read_bytes()))
                except (OSError, SyntaxError, ValueError):
                    continue  # The worker will report it, with a traceback.
    return trees


def _use_cases(classes: list[ast.ClassDef]) -> Iterator[str]:
    """Yield each constant that the classes assign to `use_case`."""
    for statement in (statement for node in classes for statement in node.body):
        match statement:
            case ast.Assign([ast.Name("use_case")], ast.Constant(str(name))):
                yield name
            case ast.AnnAssign(ast.Name("use_case"), _, ast.Constant(str(name))):
                yield name


def _leading_imports(tree: ast.Module, folder: Path) -> list[str]:
    """Return the libraries that the script imports before any of the user's code runs.

    Only these are safe to preload, since the user's code may set environment variables that a later import reads.
    """
    libraries: list[str] = []
    for statement in tree.body[1:] if ast.get_docstring(tree) is not None else tree.body:
        roots = [module.partition(".")[0] for module in _imported_modules(statement)]
        harmless = PRELOADABLE | sys.stdlib_module_names | {"veribench"}
        if not roots or any(root not in harmless or _local_module(root, folder) for root in roots):
            break
        libraries += [root for root in roots if root in PRELOADABLE]
    return list(dict.fromkeys(libraries))
