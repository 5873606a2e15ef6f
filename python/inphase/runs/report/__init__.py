"""`inphase report`: one page that needs no other file and no network. It changes no run."""

from pathlib import Path

from inphase._engine import InputError
from inphase.config.options import ReportOptions
from inphase.runs.report.contents import Contents
from inphase.runs.report.page import MARK, page
from inphase.runs.run_folder import replace_text
from inphase.runtime.messages import say


def report(options: ReportOptions, runs: list[str]) -> None:
    out = Path(options.out)
    if not options.follow and out.exists() and not _is_report(out):
        raise InputError(f"--out {out} exists and is not a report; choose another file")
    contents = Contents([Path(run) for run in runs], int(options.replies_mib * 2**20))
    if options.follow:
        from inphase.runs.report.following import follow  # aiohttp is slow to import

        return follow(contents, options.port)
    text = page(contents.read())
    try:
        replace_text(out, text)
    except OSError as error:
        raise InputError(f"cannot write --out {out}: {error.strerror}") from None
    say(f"the report is in {out}")


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MARK)) in (MARK, b"")
