"""`snugfit generate` prints one answer from a model, or holds a chat with it in the terminal."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from snugfit.cli.arguments import JsonFlag, Result, TrustRemoteCode
from snugfit.console import note, print_answer, warn
from snugfit.errors import InputError

if TYPE_CHECKING:
    from snugfit.sampling.client import Client
    from snugfit.sampling.sampler import Generation

# `snugfit eval` samples from a model too, and takes these options from here.
MODEL_HELP = "A run folder, a model folder, a Hub id, ollama:NAME, or openai:NAME with --base-url."
BaseUrl = Annotated[str | None, typer.Option(metavar="URL", help="The server of an openai: or ollama: model.")]
MaxNewTokens = Annotated[int, typer.Option(help="The most tokens in an answer.")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the text as it is, without the chat template.")]
System = Annotated[str | None, typer.Option(help="A system prompt. A run's default is the one it was trained with.")]
TopP = Annotated[float, typer.Option(help="Sample from the likeliest tokens that make up this probability.")]


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Leave it out to chat; - reads it from standard input.")
    ] = None,
    system: System = None,
    raw: Raw = False,
    suffix: Annotated[str | None, typer.Option(help="Fill the gap between PROMPT and this text.")] = None,
    max_new_tokens: MaxNewTokens = 512,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.0,
    top_p: TopP = 1.0,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End the answer here. May be repeated.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes a sampled answer repeatable.")] = None,
    base_url: BaseUrl = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: JsonFlag = False,
) -> Result:
    """Stream a model's answer to a prompt, or chat with the model."""
    from snugfit.sampling.client import Client

    if (raw or suffix is not None) and (prompt is None or system):
        raise InputError("--raw and --suffix are not for chats. Give a PROMPT, and leave out --system.")
    client = Client(model, base_url=base_url, system=system, trust_remote_code=trust_remote_code)
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
    options |= {"stop": stop or (), "seed": seed, "on_text": None if as_json and prompt is not None else print_answer}
    if prompt is None:
        return {"messages": _chat(client, options)}
    answer = client.generate(sys.stdin.read() if prompt == "-" else prompt, raw=raw, suffix=suffix, **options)
    _finish(answer)
    return {
        key: getattr(answer, key) for key in ("text", "finish_reason", "prompt_tokens", "completion_tokens", "seconds")
    }


def _chat(client: "Client", options: dict[str, Any]) -> list[dict[str, Any]]:
    """Answer each line of standard input until it ends, and return the messages of the chat."""
    messages: list[dict[str, Any]] = []
    if interactive := sys.stdin.isatty():
        _ = client.sampler  # A model that cannot load should say so before anything is typed.
        note("Type a message. Ctrl-D ends the chat.")
    while True:
        try:
            line = input(">>> " if interactive else "")
        except (EOFError, KeyboardInterrupt):
            return messages
        if line.strip():
            messages.append({"role": "user", "content": line})
            answer = client.chat(messages, **options)
            _finish(answer)
            messages.append({"role": "assistant", "content": answer.text})


def _finish(answer: "Generation") -> None:
    if not answer.text.endswith("\n"):
        print(flush=True)
    if answer.finish_reason == "length":
        warn("The answer was cut off by --max-new-tokens, or by the end of the model's context.")
