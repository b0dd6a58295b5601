"""Translating the configurations of other fine-tuning tools into recipes, with a table for each."""

from entrenar.importers import axolotl, llama_factory, llama_factory_v1, mlx_lm, trl

TOOLS = {x.TOOL.name: x.TOOL for x in (axolotl, trl, llama_factory, llama_factory_v1, mlx_lm)}
