"""Print the API reference, from the signatures and docstrings. `make api` saves it."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import pyro_sde as sde

METHODS = {
    "TimeSeries": "from_frame from_xarray unobserved with_events ahead until blank minibatch "
    "minibatches plate",
    "Skeleton": "positions",
    "SDE": "from_torchsde",
    "Fit": "smooth forecast filter simulate posterior log_evidence backtest k_step drift diffusion "
    "finished diagnose to_arviz report save scope",
}


def entry(name: str, target: Any, level: str) -> Iterator[str]:
    signature = inspect.signature(target)
    parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    arguments = inspect.Signature([x for x in parameters if x.name != "self" and name != "Fit"])
    yield f"{level} `{name}`\n"
    yield (
        "```text\n" + textwrap.fill(f"{name}{arguments}", 100, subsequent_indent="    ") + "\n```\n"
    )
    text = inspect.getdoc(target).replace("``", "`")
    text = re.sub(r"^    (\w+):", r"- `\1`:", text, flags=re.M)
    text = re.sub(r"^ +", "  ", text, flags=re.M)
    yield re.sub(r"^(Args|Attributes|Returns):$", r"\1:\n", text, flags=re.M) + "\n"


def lines() -> Iterator[str]:
    yield "# API reference\n\nWritten from the docstrings by `make api`.\n"
    modules = {
        "": sde,
        ".models": sde.models,
        ".inference": sde.inference,
        ".plots": sde.plots,
        ".thesis": sde.thesis,
    }
    for suffix, module in modules.items():
        yield f"## `pyro_sde{suffix}`\n"
        for name in module.__all__:
            if callable(target := getattr(module, name)) and name != "NonFiniteError":
                yield from entry(name, target, "###")
            for method in METHODS.get(name, "").split():
                yield from entry(f"{name}.{method}", getattr(target, method), "####")


if __name__ == "__main__":
    print("\n".join(lines()), end="")
