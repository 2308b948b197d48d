"""Reads the format that a request asks its answer to have, in any protocol."""

from typing import Any, Literal

from pydantic import Field

from forerun.errors import ParameterError
from forerun.sampling.schemas import LENIENT, loosened
from forerun.sampling.structured import StructuredOutputsParams
from forerun.server.bodies import Open


class JsonSchema(Open):
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class Format(JsonSchema):
    """Holds a format that has any schema beside its type."""

    type: Literal["text", "json_object", "json_schema"]

    def structure(self, param: str) -> StructuredOutputsParams | None:
        """Unless it is strict, what no grammar can check in the schema is passed over."""
        if self.type == "text":
            return None
        given = self._schema_holder()
        if self.type == "json_object" and not given.schema_:
            return StructuredOutputsParams(json={"type": "object"})
        if (schema := given.schema_) is None:
            raise ParameterError(f"{param} needs a json_schema that has a schema", param)
        if not given.strict and isinstance(loose := loosened(schema), dict):
            schema = {"x-guidance": LENIENT} | loose
        return StructuredOutputsParams(json=schema)

    def _schema_holder(self) -> JsonSchema:
        return self


class ResponseFormat(Format):
    """Holds `response_format`. OpenAI nests its schema, and llama-server need not."""

    json_schema: JsonSchema | None = None

    def _schema_holder(self) -> JsonSchema:
        return self.json_schema or self
