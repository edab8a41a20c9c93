"""Resolves a replaced library's import paths to its adapter's modules.

`apex.optimizers` is an alias of `pumice.compat._apex.optimizers`, not a second copy of it. So
each class exists once, and its pickles load in any process that has Pumice.
"""

import functools
import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from pumice.compat import _repeat_imports
from pumice.compat._askers import Audience, belongs_to_program
from pumice.compat._registry import Adapter


def activate(library: str, adapter: Adapter, clients: Iterable[str]) -> None:
    for active in sys.meta_path:
        if isinstance(active, _AdapterFinder) and active.library == library:
            active.audience.clients.update(clients)
            return
    finder = _AdapterFinder(library, adapter)
    finder.audience.clients.update(adapter.clients, clients)
    displaced = [name for name in list(sys.modules) if finder.target_of(name)]
    for name in displaced:
        del sys.modules[name]
    sys.meta_path.insert(0, finder)
    for name, hook in finder.hooks.items():
        if module := sys.modules.get(name):
            hook(module)
    if displaced:
        warnings.warn(
            f"{min(displaced)} was imported before pumice.compat.install, so names already "
            "taken from it are not Pumice's; call install first",
            stacklevel=3,
        )


def deactivate_all() -> None:
    """For a process that has not imported any adapter yet."""
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _AdapterFinder)]


def is_installed(name: str) -> bool:
    """Whether the real top-level module is there."""
    spec = _find_without_adapters(name, None)
    # A bare folder of that name has a spec too, without an origin.
    return spec is not None and spec.origin is not None


def has_namesake(library: str) -> bool:
    """Whether the program has a file of its own, such as popart.py. Each library is a package."""
    spec = _find_without_adapters(library, None)
    if spec is None or spec.origin is None or spec.submodule_search_locations is not None:
        return False
    return belongs_to_program(spec.origin, library)


class _AdapterFinder(importlib.metadata.DistributionFinder):
    def __init__(self, library: str, adapter: Adapter) -> None:
        self.library = library
        self._adapter = adapter
        self.overlaying = bool(adapter.overlays) and is_installed(library)
        if self.overlaying:
            self._roots = {f"{library}.{m}": f"{adapter.package}.{m}" for m in adapter.overlays}
        else:
            self._roots = {library: adapter.package}
        self._roots |= {name: f"{adapter.package}.{name}" for name in adapter.also}
        self._public_roots = {target: name for name, target in self._roots.items()}
        self._top_level_names = (library, *adapter.also)
        self._is_installed = functools.cache(is_installed)
        self.audience = Audience(self._top_level_names, self._provides)
        # Real modules, and what is done to each once it is imported.
        self.hooks: dict[str, Callable[[ModuleType], None]] = {}
        if self.overlaying:
            self.hooks[library] = self._overlay
        else:
            self.hooks |= {each.rpartition(".")[0]: self._pass_checks for each in adapter.checks}

    def _shows_caller(self, name: str, *, refusal_raises: bool) -> bool:
        """False if `name` is one that only the adapter offers, and the caller is not to see it."""
        top_level = name.partition(".")[0]
        if top_level not in self._top_level_names or self._is_installed(top_level):
            return True
        return self.audience.admits_caller(refusal_raises=refusal_raises)

    def _provides(self, name: str) -> bool:
        try:
            pkgutil.resolve_name(self.target_of(name) or name)
        except (ImportError, AttributeError):
            return False
        return True

    def target_of(self, name: str) -> str | None:
        """The adapter's module that stands for `name`, if `name` is one that it replaces."""
        return _translate(name, self._roots)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname == self.library and has_namesake(fullname):
            return None
        if fullname in self.hooks:
            spec = _find_without_adapters(fullname, path)
            if spec is not None and spec.loader is not None:
                spec.loader = _HookedLoader(spec.loader, self.hooks[fullname])
            return spec
        # An import raises if nothing is found, but importlib.util.find_spec expects None.
        importing = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if not self._shows_caller(fullname, refusal_raises=importing):
            return None
        own_name = self.target_of(fullname)
        if own_name is not None:
            own_spec = importlib.util.find_spec(own_name)
            if own_spec is not None:
                loader = _AliasLoader(functools.partial(self._import, own_name))
                spec = ModuleSpec(fullname, loader, origin=own_spec.origin)
                spec.submodule_search_locations = own_spec.submodule_search_locations
                return spec
            missing = fullname
        else:
            # `from apex import amp` searches under the adapter's own name.
            public_name = _translate(fullname, self._public_roots)
            if public_name is None or _find_without_adapters(fullname, path) is not None:
                return None
            missing = public_name
        if importing:
            raise ModuleNotFoundError(self._lacks(missing), name=missing)
        return None

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterator[importlib.metadata.Distribution]:
        wanted = context.name if context else None
        if self.overlaying or (wanted is not None and wanted.lower() != self.library):
            return
        if self._shows_caller(self.library, refusal_raises=wanted is not None):
            yield _AdapterDistribution(self.library, self._adapter.version)

    def _overlay(self, library: ModuleType) -> None:
        for name in self._adapter.overlays:
            setattr(library, name, importlib.import_module(f"{self.library}.{name}"))
        importlib.import_module(f"{self._adapter.package}._overlay").patch(library)

    def _pass_checks(self, client: ModuleType) -> None:
        for check in self._adapter.checks:
            module_name, _, function = check.rpartition(".")
            if module_name == client.__name__ and function in vars(client):
                setattr(client, function, lambda *_, **__: True)

    def _import(self, own_name: str) -> ModuleType:
        module = importlib.import_module(own_name)
        for name in self._top_level_names:
            if not self._is_installed(name):
                _repeat_imports.screen(name, self.audience)
        # The import may have loaded other modules of the adapter, now reachable as attributes.
        for name, loaded in list(sys.modules.items()):
            if public_name := _translate(name, self._public_roots):
                explain = functools.partial(self._refuse_attribute, public_name)
                vars(loaded).setdefault("__getattr__", explain)
        return module

    def _refuse_attribute(self, module_name: str, attribute: str) -> NoReturn:
        raise AttributeError(self._lacks(f"{module_name}.{attribute}"))

    def _lacks(self, name: str) -> str:
        return (
            f"Pumice's adapter for {self.library} does not provide {name!r}; "
            f"`pumice run --except {self.library}` runs a program without it"
        )


class _AliasLoader(importlib.abc.Loader):
    def __init__(self, load: Callable[[], ModuleType]) -> None:
        self._load = load

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever sys.modules holds after this call.
        sys.modules[module.__name__] = self._load()


class _HookedLoader(importlib.abc.Loader):
    """Loads a module as its own loader does, then hands it to a hook."""

    def __init__(self, loader: importlib.abc.Loader, hook: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._hook(module)


class _AdapterDistribution(importlib.metadata.Distribution):
    """Package metadata: transformers and accelerate ignore a library that has none."""

    def __init__(self, library: str, version: str) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {library}\nVersion: {version}\n"
            f"Summary: Pumice's adapter for {library}\n",
            "top_level.txt": f"{library}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent.joinpath(path)


def _translate(name: str, roots: dict[str, str]) -> str | None:
    """`name` with its longest dotted prefix among the keys of `roots` replaced by the value."""
    matches = [root for root in roots if name == root or name.startswith(f"{root}.")]
    if not matches:
        return None
    root = max(matches, key=len)
    return roots[root] + name.removeprefix(root)


def _find_without_adapters(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    for finder in sys.meta_path:
        asked = hasattr(finder, "find_spec") and not isinstance(finder, _AdapterFinder)
        if asked and (spec := finder.find_spec(name, path)):
            return spec
    return None
