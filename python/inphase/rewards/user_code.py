"""Finds a user's function, and says in one line where it failed."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.abc import MetaPathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from inphase._engine import InputError, Interrupted
from inphase.config.rl_options import is_url
from inphase.files import read_text
from inphase.runtime.children import ending_forks, note_starting_folder, starting_folder
from inphase.runtime.messages import first_line, suggestion
from inphase.runtime.redaction import origin, redacted

_DOTTED_PATH = re.compile(r"[\w-]+(\.[\w-]+)+")
_NOT_THE_USERS = (f"{Path(__file__).parents[1]}{os.sep}", sysconfig.get_path("stdlib") + "/asyncio")
# Several hooks in one file share its state, as they would in an imported module.
_files: dict[Path, tuple[str, ModuleType]] = {}
# They let users' files import modules that are not installed, and come before all other finders.
import_finders: list[MetaPathFinder] = []


def name_of(choice: str | Callable[..., object]) -> str:
    """For messages and metadata. Of a URL it keeps only the server, as the rest may hold a key."""
    if not isinstance(choice, str):
        return getattr(choice, "__name__", type(choice).__name__)
    return origin(choice) if is_url(choice) else choice


def names_a_function(choice: str) -> bool:
    file, _, name = choice.rpartition(":")
    is_dotted = _DOTTED_PATH.fullmatch(choice) and not choice.endswith(".py")
    return bool(is_dotted or (file.endswith(".py") and name))


def forget_files() -> None:
    """The next job runs its files afresh, and finds them from the present folder."""
    note_starting_folder()
    for _, module in _files.values():
        sys.modules.pop(module.__name__, None)
    _files.clear()


def load_function(choice: str | Callable[..., object], option: str) -> Callable[..., Any]:
    """From FILE.py:FUNCTION, or from MODULE.FUNCTION as slime writes it."""
    if callable(choice):
        return choice
    if not names_a_function(choice):
        raise InputError(f"{option} must be FILE.py:FUNCTION or MODULE.FUNCTION, got {choice}")
    sys.meta_path[:0] = [finder for finder in import_finders if finder not in sys.meta_path]
    is_file = ":" in choice
    place, _, name = choice.rpartition(":" if is_file else ".")
    if is_file and starting_folder() != os.getcwd():
        place = os.path.join(starting_folder(), place)
    source = read_text(place) if is_file else ""
    try:
        with ending_forks():
            module = _run_file(place, source) if is_file else _import(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {place} for {option}: {located(error)}") from error
    functions: dict[str, Callable[..., Any]] = {
        key: value for key, value in vars(module).items() if callable(value)
    }
    if name not in functions:
        raise InputError(f"{place} has no function {name}{suggestion(name, functions)}")
    return functions[name]


def takes(function: Callable[..., object], count: int) -> bool:
    """Whether so many arguments suit it. A compiled function does not tell, and so takes any."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def is_async(function: Callable[..., object]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def located(error: BaseException) -> str:
    """The error and the last line of the user's own file on its way, in place of a traceback."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((*_NOT_THE_USERS, "<frozen", importlib.__file__))
    ]
    text = redacted(str(error)) if isinstance(error, InputError) else first_line(error)
    if not frames:
        return text
    frame = [frame for frame in frames if frame.filename == frames[0].filename][-1]
    return f"{text} (at {frame.filename}:{frame.lineno})"


class Hook:
    """A function with slime's signature, whose first argument is `args`."""

    def __init__(
        self,
        choice: str | Callable[..., object],
        option: str,
        parameters: str,
        args: object,
        is_awaited: bool = False,
    ) -> None:
        self.function = load_function(choice, option)
        self.title = f"{option} {name_of(choice)}"
        self._args = args
        if not takes(self.function, 2 + parameters.count(",")):
            raise InputError(f"{self.title} must take the arguments (args, {parameters})")
        if is_async(self.function) and not is_awaited:
            raise InputError(f"{self.title} must be a plain function, not an async one")

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        with self.blamed():
            return self.function(self._args, *arguments, **keywords)

    def blamed(self) -> AbstractContextManager[None]:
        return blamed(self.title)


@contextmanager
def blamed(title: str) -> Iterator[None]:
    try:
        with ending_forks():
            yield
    except Interrupted:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{title} failed: {located(error)}") from error


def _run_file(file: str, source: str) -> ModuleType:
    path = Path(file).absolute()
    if path in _files and _files[path][0] == source:
        return _files[path][1]
    _search_in(str(path.parent))  # as a script can, the file may import its neighbours
    spec = importlib.util.spec_from_file_location(_module_name(path), path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(source, file, "exec"), vars(module))
    except BaseException:
        sys.modules.pop(spec.name, None)
        raise
    _files[path] = source, module
    return module


def _module_name(path: Path) -> str:
    """Its own name lets a spawned process import it, but a math.py must not replace `math`."""
    importlib.invalidate_caches()
    is_free = path.stem.isidentifier() and path.stem not in sys.modules
    found = importlib.util.find_spec(path.stem) if is_free else None
    return path.stem if found and found.origin == str(path) else f"inphase_reward_{path.stem}"


def _import(name: str) -> ModuleType:
    _search_in(starting_folder())
    importlib.invalidate_caches()
    return importlib.import_module(name)


def _search_in(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
