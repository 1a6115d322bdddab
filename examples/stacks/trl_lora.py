"""TRL's SFT or DPO with LoRA, on a small Llama. The argument says which."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

WORDS = ["<end>", "every", "rank", "waits", "for", "its", "peers", "and", "sends"]
words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="<end>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")

set_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 16}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
if sys.argv[1] == "sft":
    kind, config, row = SFTTrainer, SFTConfig, {"text": "every rank waits for its peers"}
else:
    kind, config = DPOTrainer, DPOConfig
    row = {"prompt": "every rank ", "chosen": "waits for its peers", "rejected": "sends"}
arguments = config(
    output_dir="checkpoints",
    per_device_train_batch_size=2,
    max_steps=4,
    report_to="none",
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
)
kind(
    model=model,
    args=arguments,
    train_dataset=Dataset.from_list([row] * 32),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
).train()
