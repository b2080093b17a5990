"""Edit a chat template that cannot render the data. The edits are Jinja code, so inference servers apply them too."""

import json
import re
from collections.abc import Collection
from datetime import date
from typing import Any

# This is the template for chats with a model that has none.
PLAIN = (
    "{{- start }}{%- for message in messages %}"
    "{{- '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{- (eos_token if message.role == 'assistant' else '') + '\\n\\n' }}"
    "{%- endfor %}{%- if add_generation_prompt %}{{- '### Assistant:\\n' }}{%- endif %}"
)

# This rewrites `messages` and `tools` into what the template that follows can express. Other chats pass unchanged.
_PREAMBLE = r"""{#- Added by snugfit: writes tools and system turns as text where the template below cannot. #}
{%- set can = CAN %}
{%- set knows_tools = can.tools if tools else can.tools_without_schemas %}
{%- set chat = namespace(system=none, turns=[], calls='', after_result=false) %}
{%- for message in messages %}
    {%- set content = message.content if message.content is string else '' %}
    {%- set calls = message.tool_calls or [] %}
    {%- set is_result = message.role == 'tool' and not knows_tools %}
    {%- if loop.first and message.role == 'system' %}
        {%- set chat.system = content %}
    {%- elif calls and (not knows_tools or (content and not can.text_with_call) or (calls[1:] and not can.calls)) %}
        {%- set chat.calls = content %}
        {%- for call in calls %}
            {%- set arguments = call.function.arguments %}
            {%- set chat.calls = chat.calls + ('\n' if chat.calls else '') + '<tool_call>\n{"name": '
                + call.function.name | tojson + ', "arguments": '
                + (arguments if arguments is string else arguments | tojson) + '}\n</tool_call>' %}
        {%- endfor %}
        {%- set chat.turns = chat.turns + [{'role': 'assistant', 'content': chat.calls,
            'reasoning_content': message.reasoning_content or ''}] %}
    {%- elif is_result or (chat.after_result and message.role == 'user') %}
        {%- set text = '<tool_response>\n' + content + '\n</tool_response>' if is_result else content %}
        {%- if chat.after_result %}
            {%- set joined = chat.turns[-1].content + '\n' + text %}
            {%- set chat.turns = chat.turns[:-1] + [{'role': 'user', 'content': joined}] %}
        {%- else %}
            {%- set chat.turns = chat.turns + [{'role': 'user', 'content': text}] %}
        {%- endif %}
    {%- else %}
        {%- set chat.turns = chat.turns + [message] %}
    {%- endif %}
    {%- set chat.after_result = is_result %}
{%- endfor %}
{%- if tools and not can.tools %}
    {%- set chat.system = (chat.system + '\n\n' if chat.system else '') + 'You can call these tools:\n' %}
    {%- for tool in tools %}
        {%- set chat.system = chat.system + (tool.function or tool) | tojson + '\n' %}
    {%- endfor %}
    {%- set chat.system = chat.system
        + 'To call one, write:\n<tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>' %}
    {%- set tools = none %}
{%- endif %}
{%- set has_user = chat.turns and chat.turns[0].role == 'user' %}
{%- if chat.system is none %}
    {%- set messages = chat.turns %}
{%- elif can.system and (has_user or can.system_alone) %}
    {%- set messages = [{'role': 'system', 'content': chat.system}] + chat.turns %}
{%- elif has_user %}
    {%- set messages = [{'role': 'user', 'content': chat.system + '\n\n' + chat.turns[0].content}] + chat.turns[1:] %}
{%- else %}
    {%- set messages = [{'role': 'user', 'content': chat.system}] + chat.turns %}
{%- endif %}
"""

_KWARG = "{#- Added by snugfit, from chat_template_kwargs. #}{%- set "


def plain_template(*, with_bos: bool) -> str:
    return PLAIN.replace("{{- start }}", "{{- bos_token }}" if with_bos else "")


def as_one_template(named: dict[str, str]) -> str:
    """Merge a model's named templates, of which one may be for chats with tools, into a single template."""
    default = (named.get("default") or next(iter(named.values()))).removesuffix("\n")
    if "tool_use" not in named:
        return default
    with_tools = named["tool_use"].removesuffix("\n")
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{default}{{% endif %}}"


def with_preamble(source: str, abilities: dict[str, bool]) -> str:
    """Prepend Jinja code that turns tools and system turns into plain text if the template does not support them.

    `abilities` says which features the template supports. It comes from `TemplateProbe.supported`.
    """
    return _PREAMBLE.replace("CAN", json.dumps(abilities)) + source


def with_end_token(source: str, header: str, old: str, new: str) -> str:
    """Edit a template so that assistant turns end with the token `new` instead of `old`.

    `header` is the text that begins an assistant turn. Other turns keep `old`, unless `header` is empty.
    """
    if not header:
        return source.replace(old, new)
    header, old, new = (json.dumps(text, ensure_ascii=False) for text in (header, old, new))
    body = source.removesuffix("\n")  # Jinja ignores a template's last line break.
    return (
        "{#- Added by snugfit: ends the assistant's turns with a token that the model was trained to write. #}\n"
        f"{{%- set whole_chat %}}\n{body}{{% endset %}}\n"
        f"{{%- for part in whole_chat.split({header}) %}}\n"
        f"    {{{{- part if loop.first else {header} + part.replace({old}, {new}, 1) }}}}\n"
        "{%- endfor %}"
    )


def with_default_system(source: str, system: str) -> str:
    """Edit a template so that a chat without a system prompt gets `system`, as rows get `data.system` in training."""
    turn = _literal({"role": "system", "content": system})
    return (
        "{#- Added by snugfit: the system prompt that the model was trained with. #}\n"
        "{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}\n"
        f"    {{%- set messages = [{turn}] + messages %}}\n"
        "{%- endif %}\n"
    ) + source


def with_kwargs(source: str, kwargs: dict[str, Any]) -> str:
    """Set the template's variables in the template itself, so that every program that runs it uses them.

    These values override any that the program passes, because some servers, such as llama.cpp's, always pass
    `enable_thinking`.
    """
    return "".join(f"{_KWARG}{name} = {_literal(value)} %}}\n" for name, value in sorted(kwargs.items())) + source


def without_kwargs(source: str, names: Collection[str]) -> str:
    """Remove the lines that `with_kwargs` added for these variables. A model saved by an earlier run may have them."""
    starts = tuple(f"{_KWARG}{name} = " for name in names)
    return "\n".join(line for line in source.split("\n") if not line.startswith(starts))


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def with_fixed_date(source: str) -> str:
    """Replace today's date by a fixed one. Otherwise the tokens would change tomorrow, and a run could not resume."""
    day = date(2024, 7, 26)  # Llama 3's templates use this date when they have no clock.
    return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: json.dumps(day.strftime(call[2])), source)
