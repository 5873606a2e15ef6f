import functools
import random

import peft
import pytest
import torch
from edge_support import write_rows
from engine_models import CONFIGS, SPARSE, WIDE_SPARSE, WINDOWED, random_tensors, write_folder
from engine_oracle import linear_layers, load_oracle
from parallel_crew import Crew
from parallel_ranks import COLLECTIVE_TIMEOUT, entropic_loss, parity_reward, train, two_turns

# No layout divides this evenly.
VOCABULARY = 101
HYBRID = CONFIGS["qwen3.5"] | {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "vocab_size": VOCABULARY,
}
MODELS = {
    "hybrid": HYBRID,
    "hybrid-untied": HYBRID | {"tie_word_embeddings": False, "num_key_value_heads": 1},
    "llama-biases": CONFIGS["llama-biases"] | {"vocab_size": VOCABULARY},
    **{name: config | {"vocab_size": VOCABULARY} for name, config in (SPARSE | WINDOWED).items()},
    # These still fit the kernels when TP halves them.
    "wide": CONFIGS["wide-qwen3.5-equal-heads"] | {"intermediate_size": 144, "vocab_size": 272},
    **{name: config | {"vocab_size": 272} for name, config in WIDE_SPARSE.items()},
}
# TP rounds differently, which can tip a router's near tie. In a small batch one such token
# outweighs all of bfloat16's other error. Here every token takes every expert, so nothing ties.
MODELS["wide-moe-without-ties"] = MODELS["wide-qwen3.5-moe"] | {"num_experts_per_tok": 8}
LENGTHS = [37, 51, 40, 2, 150, 9, 3, 64, 65, 5, 90, 4, 8, 8, 2, 2, 130, 21, 33, 7, 70]

# What a word in a job's name adds to its options.
VARIANTS = {
    "gspo": {"algorithm": "gspo", "eps_clip": 0.01, "opsm_delta": 0.005},
    "cispo": {"algorithm": "cispo", "eps_clip": 0.05, "loss_mean": "token", "unbiased_kl": True},
    "rloo": {"algorithm": "rloo", "kl_loss_coef": 0, "kl_coef": 0.2, "eps_clip_c": 1.05},
    "reinforce++": {"algorithm": "reinforce++", "kl_loss_coef": 0, "kl_coef": 0.2, "gamma": 0.9},
    "baseline": {"algorithm": "reinforce++-baseline"},
    "ppo": {"algorithm": "ppo", "gae_lambda": 0.8, "value_clip": 0.02},
    "stale": {
        "sample_ahead": 1,
        "correction": "clip",
        "correction_level": "geometric",
        "correction_high": 1.02,
        "correction_normalize": True,
        "reject": "token",
        "reject_low": 0.9,
        "veto_below": 0.7,
    },
    "masked": {"sample_ahead": 1, "correction": "mask", "correction_low": 0.97},
    "centered": {"score_centering": True, "score_centering_top_k": 9, "correction": "clip"},
    "weighted": {
        "reward": {"correct": parity_reward, "more": {"reward": parity_reward, "weight": 0.3}}
    },
    "moving": {"ref_update_every": 2, "freeze": "layers.[01],embed_tokens"},
    "int4": {"quantization": "int4", "int4_group_size": 8},
    "k1": {"kl_loss_type": "k1"},
    "k2": {"kl_loss_type": "k2"},
    "distill": {"algorithm": "distill", "distill_top_k": 30},
    "mtp": {"mtp_loss_coef": 0.5, "random_weights": True},
    "dynamic": {"dynamic_filter": "nonzero-std"},
    "muon": {"optimizer": "muon", "muon_momentum": 0.8},
    "dpo": {"algorithm": "dpo", "beta": 0.5, "sft_loss_coef": 0.3, "label_smoothing": 0.1},
    "ipo": {"algorithm": "dpo", "dpo_loss": "ipo", "beta": 0.5},
    "kto": {"algorithm": "kto", "beta": 0.5, "undesirable_weight": 1.5},
    "scores": {"algorithm": "reward-model", "center_rewards_coef": 0.1},
    "hooks": {"generate_hook": two_turns, "loss_hook": entropic_loss},
}


class Jobs:
    """Jobs by name, such as "hybrid grpo lora", and their runs on one device."""

    def __init__(self, root, device):
        self.root = root
        self.device = device
        for name in ("model", "adapter", "alone"):
            setattr(self, name, functools.cache(getattr(self, name)))
        rng = random.Random(0)
        rows = []
        for length in LENGTHS:
            first_target = rng.choice([0, length // 2, length - 1])
            mask = [int(place >= first_target) for place in range(length)]
            rows.append({"input_ids": rng.choices(range(VOCABULARY), k=length), "loss_mask": mask})
            rows[-1]["data_source"] = "long" if length > 60 else "short"
        self.data = write_rows(root / "rows.jsonl", rows)
        self.held_out = write_rows(root / "held_out.jsonl", rows[:5])

        def some(length):
            return rng.choices(range(VOCABULARY), k=length)

        pairs = [
            {"prompt_ids": some(n), "chosen_ids": some(1 + n % 7), "rejected_ids": some(1 + n % 31)}
            for n in (1, *LENGTHS)
        ]
        self.pairs = write_rows(root / "pairs.jsonl", pairs)
        self.held_out_pairs = write_rows(root / "held_out_pairs.jsonl", pairs[:5])

    def model(self, name):
        return write_folder(self.root / name, MODELS[name], random_tensors(MODELS[name]))

    def adapter(self, name):
        """With B away from zero."""
        torch.manual_seed(0)
        oracle = load_oracle(self.model(name))
        head = ["lm_head"] if name in ("hybrid-untied", "llama-biases") else []
        stacked = [
            key for key, x in oracle.named_parameters() if ".experts." in key and x.dim() == 3
        ]
        settings = peft.LoraConfig(
            r=3,
            lora_alpha=5,
            target_modules=linear_layers(oracle) + head,
            target_parameters=stacked or None,
        )
        model = peft.get_peft_model(oracle, settings)
        for key, parameter in model.named_parameters():
            if "lora_" in key:
                parameter.data = torch.randn_like(parameter) / 8
        model.save_pretrained(self.root / f"{name}-adapter", save_embedding_layers=False)
        return self.root / f"{name}-adapter"

    def options(self, job):
        model, *words = job.split()
        options = {
            "model": self.model(model),
            "data": self.data,
            "eval_data": self.held_out,
            "algorithm": "sft",
            "device": self.device,
            "dtype": "float32",
            "steps": 3,
            "batch_size": 7,
            "microbatch_tokens": 60,
            "shuffle": False,
            "save_every": 1,
            "keep_checkpoints": 0,
            "lr": 3e-3,
            "adam_beta1": 0,
            "adam_eps": 1e-2,  # so that a gradient that is all rounding noise takes no full step
            "clip_grad": 0.5,
        }
        if "lora" in words:
            options["adapter"] = self.adapter(model)
        if "grpo" in words:
            options |= {
                "algorithm": "grpo",
                "reward": parity_reward,
                "group_size": 3,
                "max_new_tokens": 12,
                "stop_token_ids": list(range(0, VOCABULARY, 9)),
                "temperature": 0.9,
                "kl_loss_coef": 0.3,
                "kl_loss_type": "k3",
                "entropy_coef": 0.05,
                "updates_per_step": 2,
                "microbatch_tokens": 200,
            }
        for word in VARIANTS.keys() & words:
            options |= VARIANTS[word]
        if options["algorithm"] in ("dpo", "kto", "reward-model"):
            options |= {"data": self.pairs, "eval_data": self.held_out_pairs, "steps": 4}
        if "teacher" in words:
            options["teacher"] = self.model("llama-biases")
        if "aux" in words:
            options["balance_loss_coef"] = 0.5
            if "index_topk" in MODELS[model]:
                options["indexer_loss_coef"] = 0.5
            if "n_routed_experts" in MODELS[model] or model == "minimax-m2":
                options["selection_bias_rate"] = 0 if "lora" in words else 0.01
        if "replay" in words:
            options["routing_replay"] = True
        if "filtered" in words:
            options |= {"top_k": 20, "top_p": 0.9}
        if "recompute" in words:
            options["recompute"] = "all"
        return options

    def alone(self, job):
        out = self.root / f"alone {job}"
        train(1, self.options(job) | {"out": out})
        return out


@pytest.fixture(scope="session")
def jobs(tmp_path_factory, device):
    return Jobs(tmp_path_factory.mktemp("jobs"), device)


class Crews(dict):
    """By their number of ranks."""

    def __init__(self, folders, device):
        self._folders = folders
        self.timeout = 40 if device == "cuda" else COLLECTIVE_TIMEOUT

    def __missing__(self, count):
        return self.setdefault(count, Crew(count, self._folders.mktemp("crew")))


@pytest.fixture(scope="module")
def crews(tmp_path_factory, device):
    yield (crews := Crews(tmp_path_factory, device))
    for crew in crews.values():
        crew.close()
