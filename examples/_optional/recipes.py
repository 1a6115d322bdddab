"""torchtitan's own recipes with other degrees of parallelism, on a few lines of text."""

import dataclasses

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import ConcatThenSplitPackingConfig
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform, apply_transforms
from torchtitan.models.common.attention.attention import FlexInnerAttention
from torchtitan.models.common.attention.cp_attention import AllGatherKVFlexInnerAttention
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def _offline(config):
    c4 = DATASETS["c4_test"]
    source = dataclasses.replace(c4.source, load_dataset_kwargs={"data_files": "assets/text.json"})
    dataset = dataclasses.replace(c4, source=source)
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=dataset)
    config.hf_assets_path = "assets"
    return config


def fsdp():
    return _offline(llama3_debugmodel())


def tp():
    return _offline(llama3_debugmodel(parallelism=ParallelismConfig(tensor_parallel_degree=2)))


def cp():
    config = llama3_debugmodel(attn_backend="flex")
    config.parallelism.context_parallel_degree = 2
    gathering = ContextParallelTransform(
        inner_attention_map={FlexInnerAttention: AllGatherKVFlexInnerAttention}
    )
    return _offline(apply_transforms(config, [gathering]))


def pp():
    degrees = ParallelismConfig(pipeline_parallel_degree=2, num_pp_microbatches=4)
    return _offline(llama3_debugmodel(parallelism=degrees))


def experts():
    return _offline(deepseek_v3_debugmodel(parallelism=ParallelismConfig(expert_parallel_degree=2)))


def saving():
    config = tp()
    config.checkpointer = CheckpointManager.Config(interval=4)
    return config


def forgetting_its_data():
    """A restart with this recipe is wrong: it reads the data from the start."""
    config = saving()
    config.checkpointer.exclude_from_loading = ["dataloader"]
    return config
