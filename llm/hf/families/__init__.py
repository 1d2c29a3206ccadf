"""The supported transformers model classes. To add one, subclass `Family` in a new file and list it here."""

from llm.hf.families.glm import Glm
from llm.hf.families.gpt2 import GPT2
from llm.hf.families.llama import Llama
from llm.hf.families.mistral import Mistral
from llm.hf.families.mixtral import Mixtral
from llm.hf.families.phi3 import Phi3
from llm.hf.families.qwen3 import Qwen3
from llm.hf.families.qwen3_moe import Qwen3Moe
from llm.hf.families.starcoder2 import Starcoder2

# An export takes the first family that can represent the model.
FAMILIES = (GPT2(), Llama(), Mistral(), Qwen3(), Starcoder2(), Mixtral(), Qwen3Moe(), Phi3(), Glm())
