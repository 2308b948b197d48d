"""Turns an input row into a request for an embedding, and its result into an output record."""

from forerun.batch.entries import Entry, JobSettings, Record, ignore, meaning, setting
from forerun.engine import Engine, Request

URL = "/v1/embeddings"
INPUT_COLUMNS = ("text", "input", "prompt", "prompt_token_ids")
OPTIONS = ("truncate_prompt_tokens", "dimensions")
INCIDENTAL_KEYS = ("id", "custom_id", "model", "user", "encoding_format")


def request_of(engine: Engine, entry: Entry, settings: JobSettings) -> Request:
    """Returns the request that a row makes, or raises a ValueError for a bad row."""
    if entry.row.fault:
        raise ValueError(entry.row.fault)
    row = entry.row.value
    row = {"text": row} if isinstance(row, str) else row
    if isinstance(row, dict) and isinstance(row.get("body"), dict):  # It is of OpenAI's Batch API.
        if row.get("url", URL) != URL:
            raise ValueError(f"url must be {URL} for this model, got {row['url']!r:.80}")
        row = row["body"]
    given = [key for key in INPUT_COLUMNS if isinstance(row, dict) and row.get(key) is not None]
    if len(given) != 1:
        raise ValueError('a row must be a string, or have one of "text", "input" and "prompt"')
    for key in row.keys() - {*INPUT_COLUMNS, *OPTIONS, *INCIDENTAL_KEYS}:
        ignore(key)
    own = {key: setting(key, row[key]) for key in OPTIONS if row.get(key) is not None}
    options = map({**settings.sampling, **own}.get, OPTIONS)
    try:
        return engine.pooling_inputs.embeddings([_text(given[0], row[given[0]])], *options)[0]
    except ValueError as error:
        raise ValueError(str(error).removeprefix("text 0: ")) from None


def _text(key: str, value: object) -> object:
    match meaning(key, value) if key == "prompt_token_ids" else value:
        case [int(), *_] as tokens:
            return {"prompt_token_ids": tokens}
        case [only]:
            return _text("text", only)
        case [_, *_] as texts:
            raise ValueError(f"the row has {len(texts)} texts; give each a row of its own")
    return value


def record_of(request: Request) -> Record:
    try:
        return {"prompt_tokens": len(request.prompt.tokens), "embedding": request.pooled().tolist()}
    except ValueError as error:
        return {"error": str(error)}
