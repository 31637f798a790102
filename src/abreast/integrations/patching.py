"""Wraps methods of another library, without being the one to import it."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

Patcher = Callable[[ModuleType], None]
"""A function that patches a module which has just been imported."""
Method = Callable[..., object]


def when_imported(name: str, patch: Patcher) -> None:
    """Call `patch` with the module of that name: now if it is imported, or else once it is."""
    if module := sys.modules.get(name):
        patch(module)
        return
    _finder.patches[name] = patch
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def wrap_methods(module: ModuleType, owner: str, names: Sequence[str], wrapper: Method) -> None:
    """Make each method of a class call `wrapper(method, self, ...)` in its place.

    A name that this release of the library lacks is left out, because a failure here would break
    the library's import for scripts that parallelize nothing.
    """
    cls = getattr(module, owner, None)
    if cls is None:
        return
    for name in names:
        if method := getattr(cls, name, None):
            setattr(cls, name, _wrapped(method, wrapper))


def _wrapped(method: Method, wrapper: Method) -> Method:
    @functools.wraps(method)
    def call(self: object, /, *args: object, **kwargs: object) -> object:
        return wrapper(method, self, *args, **kwargs)

    return call


class _PatchingFinder(MetaPathFinder):
    """Lets Python's other finders find a module, and has the module patched once it has run."""

    def __init__(self) -> None:
        self.patches: dict[str, Patcher] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.patches:
            return None
        # A finder in front of this one has had its turn, and may be the one that is asking.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _PatchingLoader(spec.loader, self.patches[name])
                return spec
        return None


class _PatchingLoader(Loader):
    """Wraps a module's own loader, and patches the module once that loader has run it."""

    def __init__(self, loader: Loader, patch: Patcher) -> None:
        self._loader = loader
        self._patch = patch

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._patch(module)


_finder = _PatchingFinder()
