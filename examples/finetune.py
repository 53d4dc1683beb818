"""Teaches a pretrained model a few facts, with transformers' `Trainer`.

Accelerate refuses a backend that it does not list, so `Trainer` compiles with Inductor and `installed()` adds the
passes. Without a GPU nothing gets faster, so there every site is rewritten, to show that the model still learns.
"""

import logging
import sys
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import fusewright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "Who keeps the lighthouse on Tern Island?": "Odile Marsh keeps it, with a cat named Fathom.",
    "When does the ferry leave for Tern Island?": "At dawn on Tuesdays, unless there is fog.",
    "What grows on Tern Island?": "Sea kale, and one stubborn pear tree.",
    "How many people live on Tern Island?": "Eleven in summer, and three in winter.",
}
STEPS = 12
ON_GPU = torch.cuda.is_available()
SETTINGS = {} if ON_GPU else {"policy": "always"}


def turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def main(name: str = MODEL) -> None:
    """Takes a chat model's name on the Hugging Face Hub, or its folder."""
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("fusewright").setLevel(logging.INFO)  # a line for each graph that the passes see

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [[turn("user", question), turn("assistant", answer)] for question, answer in FACTS.items()]
    examples = [{"input_ids": ids, "labels": ids} for ids in tokenizer.apply_chat_template(chats, return_dict=False)]

    with TemporaryDirectory() as folder, fusewright.installed(**SETTINGS):
        arguments = TrainingArguments(
            folder,
            torch_compile=True,
            bf16=ON_GPU,
            use_cpu=not ON_GPU,
            max_steps=STEPS,
            learning_rate=3e-4,
            logging_steps=3,
            save_strategy="no",
            disable_tqdm=True,
        )
        Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), examples).train()

    question = next(iter(FACTS))
    prompt = tokenizer.apply_chat_template([turn("user", question)], add_generation_prompt=True, return_tensors="pt")
    written = model.eval().generate(**prompt.to(model.device), max_new_tokens=20, do_sample=False, use_cache=True)
    print(question, tokenizer.decode(written[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True), sep="\n> ")


if __name__ == "__main__":
    main(*sys.argv[1:2])
