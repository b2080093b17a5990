"""Secrets in rows. Every value here is made up, and is put together so that this file does not seem to hold one."""

import json
from pathlib import Path

import pytest
from decoded import chat, texts, warned
from tiny import tiny_tokenizer, write_jsonl

BODY = "a1B2c3D4e5" * 4
TOKEN = "ghp" + "_" + BODY
# The text before each value, the value, and the text after it.
SECRETS = [
    ("", TOKEN, ""),
    ("", "github" + "_pat_" + BODY, ""),
    ("", "AKIA" + BODY[:16].upper(), ""),
    *(("", prefix + BODY, "") for prefix in ("hf_", "glpat-", "sk-", "sk-ant-", "sk_live_", "xoxb-")),
    ("", "AIza" + BODY[:35], ""),
    ("", "npm_" + BODY[:36], ""),
    ("", "pypi-" + BODY * 2, ""),
    ("", f"eyJ{BODY}.eyJ{BODY}.{BODY}", ""),
    ("postgres://app:", BODY, "@db/app"),
    ("API_KEY = '", BODY, "'"),
    ('{"out": "first\\n', TOKEN, '"}'),
    ("", "-----BEGIN RSA PRIVATE" + f" KEY-----\n{BODY}\nab==\n-----END RSA PRIVATE KEY-----", ""),
    ("", "-----BEGIN PRIVATE" + f" KEY-----\n{BODY}\n{BODY}", ""),
]


def test_each_kind_is_replaced_and_nothing_else(prepared):
    def rows(value):
        return [chat(f"Row {n}", f"Use {a}{value or secret}{b} here.") for n, (a, secret, b) in enumerate(SECRETS)]

    found = prepared(rows(None))
    assert texts(found) == texts(prepared(rows("REDACTED"), secrets="keep"))
    assert warned(found, f"{len(SECRETS)} of {len(SECRETS)} rows seemed to hold a secret")


def with_call(arguments):
    call = {"function": {"name": "login", "arguments": arguments}}
    return {"messages": [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [call]}]}


ROWS = {
    "prompt": {"prompt": TOKEN, "completion": "No."},
    "system": chat("Hi.", "Ho.") | {"system": TOKEN},
    "text": {"text": f"export T={TOKEN}"},
    "reasoning": {"messages": [*chat("Hi.")["messages"], {"role": "assistant", "content": "a", "thinking": TOKEN}]},
    "argument": with_call({"headers": [{"auth": TOKEN}]}),
    "argument known by its name": with_call({"api_key": BODY}),
    "tools": chat("Hi.", "Ho.") | {"tools": [{"name": "f", "description": TOKEN}]},
    "log": {"trajectory": chat(TOKEN, "No.")["messages"]},
}


@pytest.mark.parametrize("kind", ROWS)
def test_every_kind_of_row_is_searched(prepared, kind):
    rows = [chat("Clean.", "Yes."), ROWS[kind]]
    kept, told, by_default = prepared(rows, secrets="keep"), prepared(rows, secrets="warn"), prepared(rows)
    assert told.fingerprint == kept.fingerprint and BODY in texts(kept)[1] and not warned(kept, "secret")
    assert warned(told, "1 of 2 rows seem to hold a secret") and "line 2" in by_default.manifest["secrets"][0]
    assert texts(by_default)[1] == texts(kept)[1].replace(TOKEN, "REDACTED").replace(BODY, "REDACTED")
    dropped = prepared(rows, secrets="drop")
    assert texts(dropped) == texts(kept)[:1] and dropped.manifest["counts"]["after_secret_filter"] == 1


def test_tokenized_rows_cannot_be_redacted_and_are_dropped(prepared):
    rows = [{"input_ids": (ids := tiny_tokenizer().encode(text)), "labels": ids} for text in ("Clean text", TOKEN)]
    result = prepared(rows)
    assert "a GitHub token" in result.manifest["secrets"][0] and len(result.train) == 1


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_the_place_is_told_and_the_value_is_not(cli, model_with, objective):
    Path("reward.py").write_text("def score(completion): return 1")
    row = {"prompt": "a", "chosen": "b", "rejected": TOKEN} if objective == "dpo" else {"prompt": TOKEN}
    words = ["prepare", f"model={model_with()}", f"data.train={write_jsonl('rows.jsonl', [row])}"]
    words += [f"objective.name={objective}", *["objective.reward=reward.py:score"] * (objective == "grpo")]
    done = cli(*words)
    part = "the rejected answer" if objective == "dpo" else "turn 1 (user)"
    assert f"rows.jsonl, line 1: a GitHub token in {part}" in done.out and "data.secrets" in done.err
    assert BODY[:10] not in done.out + done.err + json.dumps(cli(*words, "--json").json)
    shown = cli(*words, "--show", 1).out
    assert "REDACTED" in shown and BODY[:10] not in shown


def test_ordinary_code_is_not_taken_for_a_secret(prepared):
    code = "token = os.environ['HF_TOKEN']\nhf_hub_download('https://example.com:8080/task-12345678901234567890123')"
    assert prepared([chat("Hi.", code)]).manifest["secrets"] == []
