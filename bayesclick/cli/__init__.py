"""The command line. Each command imports the library as it runs, so that help comes at once."""

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from bayesclick import __version__
from bayesclick.cli import applying, fitting, inspecting, judging
from bayesclick.cli.printing import in_command_terms, warn
from bayesclick.errors import DataError


class _Failure(click.ClickException):
    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(in_command_terms(message))
        self.exit_code = status  # type: ignore[misc]


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        hint = f" See '{error.ctx.command_path} --help'." if error.ctx else ""
        raise _Failure(error.format_message() + hint, error.exit_code) from None
    except DataError as error:
        raise _Failure(str(error)) from None
    except MemoryError:
        raise _Failure("There is not enough memory for this job.") from None
    except OSError as error:
        if error.errno == errno.EPIPE:  # as under `| head`; Click ends quietly
            raise
        raise _Failure(str(error)) from None


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with _one_line_errors():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line_errors(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            return super().invoke(ctx)


@click.group(
    cls=_Commands,
    commands=[
        fitting.demo,
        inspecting.inspect,
        fitting.fit,
        fitting.update,
        fitting.compare,
        applying.predict,
        applying.simulate,
        applying.export,
        judging.evaluate,
        judging.report,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="bayesclick")
def main() -> None:
    """Bayesian click models: relevance from biased clicks, with honest intervals.

    \b
    From a log to a judgment list:
      bayesclick fit clicks.csv
      bayesclick export clicks.bayesclick --format quepid
    """
