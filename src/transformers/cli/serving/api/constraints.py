"""Turns `response_format` and `tool_choice` into a grammar of llguidance, and reads the call that it has enforced."""

import importlib.util
import json
from dataclasses import dataclass
from typing import Any

from ..utils import ToolCall
from .fields import mapping


MAX_SCHEMA_CHARACTERS = 100_000
# With free whitespace, a small model can go on with it for ever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NO_PARAMETERS = {"properties": {}, "additionalProperties": False}

Schema = dict[str, Any]


@dataclass(frozen=True)
class Constraint:
    """The whole answer is JSON. A call is `{"name": ..., "arguments": ...}`, whatever the model's own markup."""

    grammar: str
    # The tools that the answer may call
    tool_names: frozenset[str]
    must_call: bool

    def call_in(self, text: str) -> ToolCall | None:
        """None for any other answer, and for a call that was cut short."""
        for name in self.tool_names:
            if text.startswith(start := _start_of_call(name)):
                try:
                    is_call = list(json.loads(text)) == ["name", "arguments"]
                except ValueError:
                    return None
                return ToolCall(name, text[len(start) : -1]) if is_call else None
        return None


def answer_schema(response_format: dict[str, Any], field: str) -> Schema | None:
    """The Responses API has the schema in the format itself, and chat completions one level down."""
    kind = response_format.get("type", "text" if not response_format else None)
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    schema = (mapping(response_format, "json_schema") or response_format).get("schema")
    if kind != "json_schema" or not isinstance(schema, dict):
        raise ValueError(f"`{field}` must have the type 'text', 'json_object', or 'json_schema' with a `schema`.")
    return schema


def functions_in(tools: Any) -> dict[str, Schema]:
    """The parameters of each tool, by its name."""
    if not isinstance(tools or [], list):
        raise ValueError("`tools` must be a list.")
    functions = {}
    for tool in tools or []:
        function = (mapping(tool, "function") or tool) if isinstance(tool, dict) else {}
        if not isinstance(function.get("name"), str) or tool.get("type", "function") != "function":
            raise ValueError(f"`tools` may hold only functions with a name, but has {tool!r:.80}.")
        functions[function["name"]] = {"type": "object"} | (mapping(function, "parameters") or NO_PARAMETERS)
    return functions


def constraint_of(schema: Schema | None, field: str, tools: Any, tool_choice: Any) -> Constraint | None:
    """`schema` is that of the answer, from `field`. None if the model is free to write anything."""
    functions = functions_in(tools)
    must_call = tool_choice not in (None, "auto", "none")
    if must_call:
        field = "tool_choice"
        functions = _chosen(functions, tool_choice)
    elif schema is None:
        return None
    elif tool_choice == "none":
        functions = {}

    options = [f'{json.dumps(_start_of_call(name))} {_rule(each)} "}}"' for name, each in functions.items()]
    if schema is not None and not must_call:
        options.append(_rule(schema))
    return Constraint(_compiled(f"start: {' | '.join(options)}", field), frozenset(functions), must_call)


def _chosen(functions: dict[str, Schema], tool_choice: Any) -> dict[str, Schema]:
    if not functions:
        raise ValueError("`tool_choice` asks for a call, but the request has no `tools`.")
    if tool_choice == "required":
        return functions
    if not isinstance(tool_choice, dict) or tool_choice.get("type") != "function":
        raise ValueError("`tool_choice` must be 'none', 'auto', 'required' or one function.")
    name = str((mapping(tool_choice, "function") or tool_choice).get("name"))
    if name not in functions:
        raise ValueError(f"`tool_choice` names {name!r:.80}, which is not in `tools`.")
    return {name: functions[name]}


def _start_of_call(name: str) -> str:
    return f'{{"name": {json.dumps(name)}, "arguments": '


def _rule(schema: Schema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE})}"


def _compiled(lark: str, field: str) -> str:
    if importlib.util.find_spec("llguidance") is None:
        raise ValueError(f"To enforce `{field}`, the server needs llguidance: `pip install llguidance`.")
    if len(lark) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(
            f"The schemas of `{field}` have {len(lark)} characters, and may have {MAX_SCHEMA_CHARACTERS}."
        )
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_lark(lark)
    if error := LLMatcher.validate_grammar(grammar):
        raise ValueError(f"`{field}` cannot be enforced: {error:.500}")
    return grammar
