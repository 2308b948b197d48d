"""Edits a snippet with prompt lookup: most of the answer is copied, so drafts are mostly right."""

from forerun import LLM, SamplingParams

REQUEST = """Rename `res` to `totals`. Reply with the complete code only.

```python
def sum_by_customer(orders):
    res = {}
    for order in orders:
        amount = order["quantity"] * order["unit_price"]
        res[order["customer_id"]] = res.get(order["customer_id"], 0) + amount
    return res
```"""

llm = LLM(
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    quantization="q4_0",
    speculative_config={"method": "ngram", "num_speculative_tokens": 10},
)
messages = [{"role": "user", "content": REQUEST}]
output = llm.chat(messages, SamplingParams(temperature=0, max_tokens=200))[0].outputs[0]
print(output.text)
print(f"{len(output.token_ids)} tokens; {output.spec_decode_metrics}")
