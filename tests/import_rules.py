"""The rules for files and names that `lint-imports` holds, beside its own for layers and circles."""

import ast
import collections
import importlib.util
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


def misnamed(modules, packages, public):
    """Every file is private, `_topic.py`, but for a package's `internal.py` and the modules that users import."""
    for module in modules - public:
        *parents, last = module.split(".")
        is_main_package = module in packages and len(parents) <= 1
        if not (is_main_package or last.startswith("_") or last == "internal"):
            yield f"{module} must be called _{last}"


def trespasses(imports):
    """A private file is imported only from inside the package that holds it."""
    for importer, imported in imports:
        package, mark, _ = imported.partition("._")
        if mark and not f"{importer}.".startswith(f"{package}."):
            yield f"{importer} imports {imported}; take the name from {package} or {package}.internal"


def homonyms(sources, allowed):
    """A name that other files may import is defined once."""
    homes = collections.defaultdict(set)
    for module, source in sources.items():
        for name in _defined(ast.parse(source)):
            homes[name].add(module)
    for name, modules in homes.items():
        if len(modules) > 1 and not name.startswith("_") and name not in allowed:
            yield f"{name} is defined in {' and '.join(sorted(modules))}"


def _defined(tree):
    for node in tree.body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.TypeAlias(name=ast.Name(name)):
                yield name
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                yield from (part.id for part in parts if isinstance(part, ast.Name))


class Names(Contract):
    public_modules = fields.SetField(subfield=fields.StringField())
    public_homonyms = fields.SetField(subfield=fields.StringField())

    def check(self, graph, verbose):
        modules = set(graph.modules)
        specs = {module: importlib.util.find_spec(module) for module in modules}
        packages = {module for module, spec in specs.items() if spec.submodule_search_locations}
        imports = [(module, each) for module in modules for each in graph.find_modules_directly_imported_by(module)]
        sources = {module: Path(spec.origin).read_bytes() for module, spec in specs.items()}
        faults = [
            *misnamed(modules, packages, self.public_modules),
            *trespasses(imports),
            *homonyms(sources, self.public_homonyms),
        ]
        return ContractCheck(kept=not faults, metadata={"faults": sorted(faults)})

    def render_broken_contract(self, check):
        for fault in check.metadata["faults"]:
            output.print_error(fault, bold=False)
