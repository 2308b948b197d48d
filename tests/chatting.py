"""Real chat templates with small vocabularies, and a model that says what a test tells it to."""

import contextlib
import json
import re
import threading

import numpy as np
import openai
import tiny
import tokenizers
import uvicorn

from forerun import LLM
from forerun.engine.decoding import TokenCommitter
from forerun.llm import engine_of
from forerun.server.app import Options, create_app
from forerun.server.running import bound_socket

MARKER = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^>]+>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>")
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"]
UNNAMED = {"LFM2-8B": "<|tool_call_start|><|tool_call_end|>", "gpt-oss": "<|constrain|>"}
TEMPLATES = [
    "GLM-4.6",
    "GLM-4.7-Flash",
    "LFM2-8B-A1B",
    "LFM2.5-8B-A1B",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "NVIDIA-Nemotron-Nano-v2",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-V3.1",
    "google-gemma-4-31B-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "ibm-granite-granite-4.0",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "muse-glimmer",
    "openai-gpt-oss-120b",
    "trl-qwen3_5_nothink",
    "trl-qwen3_6",
    "trl-qwen3_vl",
    "unsloth-mistral-Devstral-Small-2507",
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning or '' }}{{ m.content }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'


def tool_loop(prompt):
    """A script that calls the tool, and then tells its result."""
    return (
        "<think>Read.</think>At 12:04." if "12:04" in prompt else f"<think>Ask.</think>Wait.{CALL}"
    )


def real_template(name):
    text = tiny.public_data(f"templates/{name}.jinja").read_text()
    return text + "".join(f"{{# {tokens} #}}" for key, tokens in UNNAMED.items() if key in name)


def save_tokenizer(folder, template, tags=TAGS, **config):
    """A token for each byte. The template's markers are special tokens, and `tags` added ones."""
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = ["<s>", "</s>", *sorted(level.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = level, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*words[:2], *sorted(set(MARKER.findall(template)))])
    backend.add_tokens(tags)
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config |= {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


class Scripted:
    """A server on loopback whose model wants to write `script`, and then to end. A script may be a
    function of the prompt.

    Only its logits are changed, so every mask holds. Where one forbids the script's token, the
    model closes what is open, or else picks at random.
    """

    def __init__(self, llm, url):
        self.llm, self.url, self.script, self.prompts = llm, url, "", []
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def post(self, route, **body):
        """Returns the status and the JSON body."""
        try:
            return 200, self.openai.post(self.url + route, body=body, cast_to=object)
        except openai.APIStatusError as error:
            return error.status_code, error.response.json()

    def chat(self, script, messages=({"role": "user", "content": "Tide?"},), **body):
        self.script = script
        status, answer = self.post("/v1/chat/completions", messages=messages, temperature=0, **body)
        assert status == 200, answer
        self.usage = answer["usage"]
        return answer["choices"][0]


@contextlib.contextmanager
def scripted(model, folder, monkeypatch, template=CHATML, tags=TAGS, **config):
    tokenizer = save_tokenizer(folder, template, tags, **config)
    llm, picked = LLM(model, tokenizer=tokenizer), TokenCommitter._picked
    encode = llm.get_tokenizer().encode
    closers = encode('"}])>0', False)

    def steered(self, sequence, token, row, logits):
        script, place = server.script, len(sequence.completion.token_ids)
        wanted = [
            *encode(script(sequence.request.prompt.text) if callable(script) else script, False),
            1,
        ]
        if not place:
            server.prompts.append(sequence.request.prompt)
        logits = np.random.default_rng(place).random(333, np.float32)
        logits[closers], logits[1] = logits[closers] + 2, 5
        logits[wanted[min(place, len(wanted) - 1)]] = 1000
        return picked(self, sequence, int(logits.argmax()), row, logits)

    app = create_app(engine_of(llm), Options(["tiny"]))
    http = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with monkeypatch.context() as patch, bound_socket("127.0.0.1", 0) as listener:
        patch.setattr(TokenCommitter, "_picked", steered)
        listener.listen()
        server = Scripted(llm, f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread = threading.Thread(target=http.run, args=([listener],))
        thread.start()
        try:
            yield server
        finally:
            server.openai.close()
            http.should_exit = True
            thread.join()
