"""Writes models into stores, as Ollama and LM Studio lay them out."""

import hashlib
import json


def in_ollama(store, name, weights, config=None, **layers):
    """`name` is HOST/OWNER/NAME/TAG, or NAME/TAG in the library. Layers are text, JSON or files."""

    def blob(kind, value):
        data = value.read_bytes() if hasattr(value, "read_bytes") else value
        data = data if isinstance(data, bytes | str) else json.dumps(data)
        data = data.encode() if isinstance(data, str) else data
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)}

    layers = ({"model": weights} if weights else {}) | layers
    manifest = {
        "schemaVersion": 2,
        "config": blob("application/vnd.docker.container.image.v1+json", config or {}),
        "layers": [blob(f"application/vnd.ollama.image.{k}", v) for k, v in layers.items()],
    }
    place = name if name.count("/") == 3 else f"registry.ollama.ai/library/{name}"
    path = store / "manifests" / place
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path


def snapshot(folder):
    """Returns all that would show a write to a folder."""
    return {each: (each.stat().st_size, each.stat().st_mtime_ns) for each in folder.rglob("*")}
