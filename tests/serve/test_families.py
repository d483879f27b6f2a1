"""The chat templates that models ship, as TRL keeps them. Each says itself how its model would write an answer."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from serve_helpers import CLOCK, byte_tokenizer, scripted, user

# By template, the token after an answer and that after a call, if it is another.
FAMILIES = {
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>"],
    "mistral_7b_v0_3": ["</s>"],
    "mistral_medium_3_5": ["</s>"],
    "gemma3": ["<end_of_turn>"],
    "gemma4_v10": ["<turn|>", "<|tool_response>"],
    "deepseekv3_v2": ["<\uff5cend▁of▁sentence\uff5c>"],
    "deepseekv3_v5": ["<\uff5cend▁of▁sentence\uff5c>"],
    "deepseekv4_1_flash": ["<\uff5cend▁of▁sentence\uff5c>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "lfm2_2_5": ["<|im_end|>"],
}
REASONERS = ("qwen3", "gemma4", "mistral_medium", "deepseek", "gptoss")
MARK = re.compile(r'<[|\uff5c][\w▁"]+[|\uff5c]?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call)>')
PLACE = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Łódź"], "type": "string"}}, "required": ["city"]}
PLACE["properties"]["days"] = {"type": "integer", "minimum": 1, "maximum": 3}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Rain", "parameters": PLACE}}, CLOCK]
PLACE["additionalProperties"] = False
ARGUMENTS = [{"city": "Łódź", "days": 2}, {"city": "Oslo"}]


def tokenizer_for(name, source):
    tokenizer = byte_tokenizer(source, special=sorted({*MARK.findall(source), *FAMILIES[name]}))
    tokenizer.bos_token, tokenizer.eos_token = "<|im_start|>", FAMILIES[name][0]
    return tokenizer


class Family:
    def __init__(self, name, server, script):
        self.name, self.server, self.script = name, server, script

    def ask(self, text, messages="Rain?", **fields):
        self.script.text = text
        return self.server.choice(True, messages, **{"max_tokens": 400} | fields)

    def written(self, arguments):
        """The calls as the template shows them, or as it is told to if it shows none."""
        if self.name == "gemma3":
            return "\n".join(
                f"<tool_call>{json.dumps({'name': 'weather', 'arguments': it})}</tool_call>" for it in arguments
            )
        spelled = [json.dumps(it) if self.name.startswith("deepseekv3") else it for it in arguments]
        calls = [
            {"id": "a" * 9, "type": "function", "function": {"name": "weather", "arguments": it}} for it in spelled
        ]
        messages = [*user("Rain?"), {"role": "assistant", "content": "", "tool_calls": calls}]
        text = self.script.tokenizer.apply_chat_template(messages, tools=TOOLS[:1], tokenize=False).rpartition("Rain?")[
            2
        ]
        ends = r"assistant(<\|end_header_id\|>)?|model\n|Assistant\uff5c>|</think>|<channel\|>|\[/INST\]"
        return text[[*re.finditer(ends, text)][-1].end() :].lstrip("\n")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    trl = importlib.util.find_spec("trl") or pytest.skip("the templates come with trl")
    source = (Path(trl.origin).parent / "chat_templates" / f"{request.param}.jinja").read_text(encoding="utf-8")
    tokenizer = tokenizer_for(request.param, source)
    ends = [0, *tokenizer.convert_tokens_to_ids(FAMILIES[request.param][1:])]  # the template must tell the other
    sizes = {"vocab_size": 32 * (len(tokenizer) // 32 + 1), "max_position_embeddings": 4096, "num_hidden_layers": 1}
    with scripted(tokenizer, eos_token_id=ends, **sizes) as (server, script):
        yield Family(request.param, server, script)


def calls_of(choice):
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    return [json.loads(each.function.arguments) for each in choice.message.tool_calls]


def test_calls_are_read_as_the_template_writes_them(family):
    arguments = ARGUMENTS[: 1 if family.name in ("llama3_1", "gptoss") else 2]
    assert calls_of(family.ask(family.written(arguments), tools=TOOLS, reasoning_effort="none")) == arguments


def test_a_forced_call_fits_its_schema(family):
    (arguments,) = calls_of(family.ask("No.", tools=TOOLS, tool_choice=TOOLS[0], reasoning_effort="none"))
    assert (arguments["city"] in ("Oslo", "Łódź"), arguments.get("days", 1) in (1, 2, 3)) == (True, True)


def test_a_strict_tool_may_be_called_or_not(family):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    markup = family.server.served.template.markup
    calls = [("weather", json.dumps(each, ensure_ascii=False)) for each in ARGUMENTS[: 1 + bool(markup.separator)]]
    choice = family.ask(markup.written(calls), tools=strict, reasoning_effort="none")
    assert calls_of(choice) == ARGUMENTS[: len(calls)]
    assert family.ask(markup.answer + "No.", tools=strict, reasoning_effort="none").message.content == "No."


def test_reasoning_is_kept_apart_from_a_stop_and_a_schema(family):
    template, thought = family.server.served.template, ""
    if family.name.startswith(REASONERS):
        family.ask("", reasoning_effort="max", max_tokens=1)
        opening, closing = template.markup.reasoning
        thought = opening * (not family.script.shown.rstrip().endswith(opening)) + "So {." + closing
    format = {"type": "json_schema", "json_schema": {"name": "it", "schema": PLACE}}
    for fields, text, content in (
        ({"stop": "."}, "Yes. No", "Yes"),
        ({"response_format": format}, *['{"city": "Oslo"}'] * 2),
    ):
        choice = family.ask(thought + template.markup.answer + text, reasoning_effort="max", **fields)
        found = getattr(choice.message, "reasoning_content", ""), choice.message.content, choice.finish_reason
        assert found == ("So {." * bool(thought), content, "stop")


def test_the_model_sees_a_whole_history_and_no_users_control_token(family):
    tokenizer, marks = family.script.tokenizer, "".join(MARK.findall(family.script.tokenizer.chat_template)[:12])

    def control_tokens(extra):
        function = [{"name": "weather", "arguments": json.dumps({"city": it + extra})} for it in ("Bern", "Graz")]
        calls = [{"id": f"call_{at}", "type": "function", "function": each} for at, each in enumerate(function)]
        said = [("system", "Rule"), ("assistant", "Welcome"), ("user", "Well"), ("user", "Query")]
        messages = [{"role": role, "content": text + extra} for role, text in said]
        messages += [{"role": "assistant", "content": "Wait" + extra, "reasoning_content": "Hm", "tool_calls": calls}]
        messages += [{"role": "tool", "tool_call_id": f"call_{at}", "content": f"Wet{at}{extra}"} for at in (0, 1)]
        family.ask("", messages, tools=TOOLS, max_tokens=1)
        words = ["Rule", "Welcome", "Well", "Query", "Wait", "Bern", "Graz", "Wet0", "Wet1", "clock"]
        assert [each for each in words if each not in family.script.shown] == []
        return [each for each in family.script.prompt if each in tokenizer.added_tokens_decoder]

    assert control_tokens("") == control_tokens(marks[:60])


def test_the_model_sees_all_of_a_tools_schema_and_a_lone_system_message(family):
    nested = {"properties": {"at": {"$ref": "#/$defs/Place"}}, "$defs": {"Place": {"properties": {"street": {}}}}}
    with_default = {"properties": {"street": {"type": "integer", "enum": [1, 2], "default": 1}}}
    for schema in (nested, with_default):
        family.ask("", tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}], max_tokens=1)
        assert "street" in family.script.shown
    family.ask("", [{"role": "system", "content": "Rule"}], max_tokens=1)
    assert "Rule" in family.script.shown
