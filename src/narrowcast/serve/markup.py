"""How each family of models marks its reasoning and its tool calls. The chat template says which a model has."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

Json = dict[str, Any]
Tools = Mapping[str, Json]  # each one's parameters, by name
Calls = list[tuple[str, str]]  # names, and arguments as JSON


class Markup(NamedTuple):
    """A call is `opening`, a body and `closing`. Without a closing, the body is the rest of the answer."""

    opening: str
    body: tuple[str, str]  # what stands before and after the arguments of a call that we force; NAME is its name
    closing: str
    read: Callable[[str, Tools], Calls]  # of a body; raises ValueError if it is garbled
    reasoning: tuple[str, str] = ("<think>", "</think>")
    separator: str | None = "\n"  # between calls; None if an answer has only one
    opening_pattern: str | None = None  # if a model may write more than one opening
    answer: str = ""  # what precedes the text for the user
    skipped_pattern: str | None = None
    other_tokens: str = ""  # special ones that `read` or the patterns must see
    block: tuple[str, str] = ("", "")  # what stands around all of an answer's calls
    efforts: tuple[str, ...] = ()  # of reasoning, if the model knows fewer than its template takes

    def written(self, calls: Calls) -> str:
        before, after = self.opening + self.body[0], self.body[1] + self.closing
        each = (before.replace("NAME", name) + arguments + after for name, arguments in calls)
        return (self.separator or "").join(each).join(self.block)


def _no_number(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_no_number, strict=True)


def _object(text: str) -> str:
    if not isinstance(_DECODER.decode(text), dict):
        raise ValueError("the arguments are no object")
    return text.strip()


def _written(arguments: object) -> str:
    return _object(json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode())


def _parts(pattern: str, text: str) -> tuple[str, ...]:
    if (found := re.fullmatch(pattern, text.strip(), re.S)) is None:
        raise ValueError("not a call")
    return found.groups()


def _json_calls(body: str, tools: Tools) -> Calls:
    """Objects with a name and arguments: a list of those, or one after another."""
    found, calls, rest = [], [], body.strip()
    while rest:
        value, end = _DECODER.raw_decode(rest)
        found += value if isinstance(value, list) else [value]
        rest = rest[end:].lstrip("; \n")
    # Arguments keep their spelling, since Python would round a long number.
    spelled = []
    for key in re.finditer(r'"(?:arguments|parameters)"\s*:\s*(?=\{)', body):
        value, end = _DECODER.raw_decode(body, key.end())
        spelled.append((value, body[key.end() : end]))
    for call in found:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise ValueError("a call has no name")
        arguments = call.get("arguments", call.get("parameters"))
        text = next((text for value, text in spelled if value == arguments), arguments)
        calls.append((call["name"], _object(text if isinstance(text, str) else "")))
    return calls


def _typed(pairs: list[tuple[str, str]], parameters: Json) -> str:
    """Where values are written as bare text, only the schema tells "1" from 1."""
    arguments: Json = {}
    for key, text in pairs:
        own = properties.get(key) if isinstance(properties := parameters.get("properties"), dict) else None
        kinds = [own, *own.get("anyOf", ())] if isinstance(own, dict) else []
        may_be_text = any(isinstance(each, dict) and "string" in str(each.get("type")) for each in kinds)
        spelled = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
        try:
            arguments[key] = text if may_be_text else _DECODER.decode(spelled)
        except ValueError:
            arguments[key] = text
    return _written(arguments)


def _tagged_calls(body: str, tools: Tools) -> Calls:
    """Between <tool_call> tags, models write JSON, Qwen's XML or GLM's."""
    if body.lstrip().startswith(("{", "[")):
        return _json_calls(body, tools)
    if body.lstrip().startswith("<function="):
        name, rest = _parts(r"<function=([^>\n]+)>(.*)</function>", body)
        pair = r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"
    else:
        name, rest = _parts(r"([\w.-]+)(.*)", body)
        pair = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    if re.sub(pair, "", rest, flags=re.S).strip():
        return [(name, _object(rest))]
    return [(name, _typed(re.findall(pair, rest, re.S), tools.get(name, {})))]


def _gemma_calls(body: str, tools: Tools) -> Calls:
    """JSON, but for bare keys and a token in place of quotes."""
    name, rest = _parts(r"call:([\w.-]+)(\{.*\})", body)
    if not rest.startswith('{"'):
        pieces = rest.split('<|"|>')
        pieces[::2] = [re.sub(r"([{,]\s*)([^\s{}\[\],:]+)\s*:", r'\1"\2":', each) for each in pieces[::2]]
        pieces[1::2] = [json.dumps(each, ensure_ascii=False) for each in pieces[1::2]]
        rest = "".join(pieces)
    return [(name, _object(rest))]


def _mistral_calls(body: str, tools: Tools) -> Calls:
    calls: Calls = []
    for each in body.split("[TOOL_CALLS]"):
        if each.lstrip().startswith("["):
            calls += _json_calls(each, tools)
        else:
            name, rest = _parts(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)", each)
            calls.append((name, _object(rest)))
    return calls


def _harmony_calls(body: str, tools: Tools) -> Calls:
    name, rest = _parts(r"([\w.-]+).*?<\|message\|>(.*)", body)
    return [(name, _object(rest))]


def _deepseek_calls(body: str, tools: Tools) -> Calls:
    if body.startswith(f"function{_SEPARATOR}") and body.endswith("```"):
        name, rest = _parts(rf"function{_SEPARATOR}([\w.-]+)\s*```json(.*)```", body)
    else:
        name, rest = _parts(rf"([\w.-]+){_SEPARATOR}(.*)", body)
    return [(name, _object(rest))]


def _dsml_calls(body: str, tools: Tools) -> Calls:
    name, rest = _parts(r'([\w.-]+)">(.*)', body)
    pair = rf'<{_DSML} ?parameter name="([^"]*)" string="(true|false)">(.*?)</{_DSML} ?parameter>'
    if re.sub(pair, "", rest, flags=re.S).strip():
        return [(name, _object(rest))]
    found = re.findall(pair, rest, re.S)
    return [(name, _written({key: it if is_text == "true" else _DECODER.decode(it) for key, is_text, it in found}))]


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_DECODER.decode(node.id))


def _python_calls(body: str, tools: Tools) -> Calls:
    """Calls with keywords, in a list or one to a line. They are parsed, never run."""
    if forced := re.fullmatch(r"\[?([\w.-]+)\(\*\*(\{.*\})\)\]?", body, re.S):
        return [(forced[1], _object(forced[2]))]
    calls: Calls = []
    for line in ast.parse(body.strip()).body:
        value = line.value if isinstance(line, ast.Expr) else line
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                raise ValueError("not a call with keywords")
            arguments = {each.arg: ast.literal_eval(_JsonConstants().visit(each.value)) for each in call.keywords}
            calls.append((ast.unparse(call.func).replace(" ", ""), _written(arguments)))
    return calls


def _deepseek_token(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def _dsml(gap: str, block: str) -> Markup:
    """DeepSeek's, from V3.2 on. Each release names the tags a little differently."""
    invoke, calls = f"{_DSML}{gap}invoke", f"{_DSML}{gap}{block}"
    marks = f'<{invoke} name="', ('NAME">\n', "\n"), f"</{invoke}>"
    return Markup(*marks, _dsml_calls, block=(f"<{calls}>\n", f"\n</{calls}>"))


_SEPARATOR, _DSML = _deepseek_token("tool sep"), "\uff5cDSML\uff5c"
_DEEPSEEK = Markup(
    _deepseek_token("tool call begin"),
    (f"NAME{_SEPARATOR}", ""),
    _deepseek_token("tool call end"),
    _deepseek_calls,
    separator="",
    block=(_deepseek_token("tool calls begin"), _deepseek_token("tool calls end")),
)
# Also what we ask of a model whose template knows no tools.
HERMES = Markup(
    "<tool_call>",
    ('\n{"name": "NAME", "arguments": ', "}\n"),
    "</tool_call>",
    _tagged_calls,
    other_tokens="<arg_key></arg_key><arg_value></arg_value>",
)
_MISTRAL = Markup(
    "[TOOL_CALLS]",
    ('[{"name": "NAME", "arguments": ', "}]"),
    "",
    _mistral_calls,
    ("[THINK]", "[/THINK]"),
    separator="",
    other_tokens="[ARGS][CALL_ID]",
)
_HARMONY = Markup(
    "<|channel|>commentary to=functions.",
    ("NAME <|constrain|>json<|message|>", ""),
    "",
    _harmony_calls,
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    separator=None,
    opening_pattern=r"(?:<\|channel\|>\w+ )?to=functions\.",
    answer="<|channel|>final<|message|>",
    skipped_pattern=r"<\|channel\|>(?:final ?(?:<\|constrain\|>\w+)?|commentary)<\|message\|>"
    r"|<\|end\|>|<\|start\|>assistant",
    other_tokens="<|constrain|>",
    efforts=("low", "medium", "high"),
)
_LLAMA = Markup(
    "",
    ('{"name": "NAME", "parameters": ', "}"),
    "",
    _json_calls,
    separator=None,
    opening_pattern=r"(?=\{)",
)
# By what the template's source holds. The first that fits is taken.
_MARKUPS = {
    ("<|channel|>", "<|message|>"): _HARMONY,
    ("<|tool_call>",): Markup(
        "<|tool_call>",
        ("call:NAME", ""),
        "<tool_call|>",
        _gemma_calls,
        ("<|channel>thought", "<channel|>"),
        separator="",
        other_tokens='<|"|>',
    ),
    ("[TOOL_CALLS]", "[ARGS]"): _MISTRAL._replace(body=("NAME[ARGS]", "")),
    ("[TOOL_CALLS]",): _MISTRAL,
    (_DSML, " invoke"): _dsml(" ", "calls"),
    (_DSML, "function_calls"): _dsml("", "function_calls"),
    (_DSML,): _dsml("", "tool_calls"),
    (_SEPARATOR, "```json"): _DEEPSEEK._replace(body=(f"function{_SEPARATOR}NAME\n```json\n", "\n```"), separator="\n"),
    (_SEPARATOR,): _DEEPSEEK,
    ("<|tool_call_start|>",): Markup(
        "<|tool_call_start|>", ("[NAME(**", ")]"), "<|tool_call_end|>", _python_calls, separator=""
    ),
    ("<function_calls>", "<functions>"): Markup(
        "<function_calls>", ("NAME(**", ")"), "</function_calls>", _python_calls
    ),
    ("<tool_call>", "<function="): HERMES._replace(body=("\n<function=NAME>\n", "\n</function>\n")),
    ("<tool_call>", "<arg_key>"): HERMES._replace(body=("NAME\n", "\n")),
    ("<tool_call>",): HERMES,
    ("<|start_header_id|>", '"parameters": '): _LLAMA,
}


def markup_of(template: str) -> Markup | None:
    return next((markup for marks, markup in _MARKUPS.items() if all(each in template for each in marks)), None)
