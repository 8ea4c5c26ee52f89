"""TransformerLens's names that this package lacks, each with what to use."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_INSTEAD = {
    "HookedTransformer TransformerBridge boot_transformers from_pretrained_no_processing": "`residuum.Model.load`",
    "HookedTransformerConfig": "`residuum.Model.load`, on a folder with a config.json",
    "ActivationCache": "`residuum.Cache`, which `run_with_cache` gives",
    "utils utilities": "the package itself, as in `residuum.get_act_name` and `residuum.test_prompt`",
    "patching": "`model.sweep(task, site, source='clean')`, and `model.paths`",
    "head_detector": "`model.heads`",
    "evals": "`model.evaluate`, and `model.loss`",
    "SVDInterpreter": "`model.ov`, and `model.neuron`",
    "JacobianLens": "`model.jacobian` to fit one, and `model.lens(prompt, jacobian=…)`",
    "to_numpy": "`np.asarray`, since every result is an array already",
    "tokenizer": "`to_tokens`, `to_str_tokens` and `to_string`",
    "hook_dict hook_points mod_dict": "`hook_names`",
    "add_perma_hook": "`add_hook`, or `under` for a change that holds in every call",
    "add_caching_hooks get_caching_hooks cache_all cache_some": "`run_with_cache(input, names_filter=…)`",
    "remove_all_hook_fns clear_contexts": "`reset_hooks`",
    "set_use_attn_result compute_head_results": "`names_filter='result'`, or `cache.stack_head_results`",
    "set_use_split_qkv_input set_use_attn_in": "`model.paths`, which patches one head's query, key or value input",
    "set_use_hook_mlp_in": "the site `hook_mlp_in`, which is always there",
    "fold_ln fold_layer_norm fold_value_biases process_weights process_weights_": "`enable_compatibility_mode`",
    "center_writing_weights center_unembed": "`enable_compatibility_mode`",
    "all_composition_scores": "`model.compose`",
    "loss_fn": "`model(input, return_type='loss')`",
    "embed W_E_pos": "`W_E` and `W_pos`",
    "pos_embed": "`W_pos`",
    "accumulated_bias": "`cache.stack_head_results(incl_remainder=True)`, or the `bias` of `model.attribute`",
    "generate_stream": "`generate`",
    "parameters named_parameters state_dict": "the weights by name, such as `W_Q`, or `save_pretrained`",
    "to cuda cpu eval train zero_grad requires_grad_ toggle_autodiff": "nothing: there is no GPU and no autograd",
    "logit_lens": "`model.lens`, or `model.unembed` of `cache.accumulated_resid()`",
    "logit_attrs": "`model.attribute`, or `apply_ln_to_stack` with `tokens_to_residual_directions`",
    "get_full_resid_decomposition": "`decompose_resid` and `stack_head_results`",
    "stack_neuron_results get_neuron_results": "`model.attribute(task, neurons=…)`",
    "remove_batch_dim apply_slice_to_batch_dim": "`run_with_cache(input, remove_batch_dim=True)`",
    "cache_dict": "`dict(cache)`",
    "has_embed has_pos_embed": "`'hook_embed' in cache`",
    "device dtype": "nothing: every pass is in `float32`, on the CPU",
    "refactor_factored_attn_matrices": "`OV.svd()` and `QK.svd()`, which are the same with or without it",
    "start_at_layer": "`model.trace(input).resume(residuum.patch(('resid_pre', layer), stream))`",
    "incl_bwd": "`model.gradients`, or `bwd_hooks`",
    "attention_mask padding_side": "a list of prompts, which may differ in length",
    "Vh": "`V`",
}
_BY_NAME = {name: instead for names, instead in _INSTEAD.items() for name in names.split()}


def refuse(name: str, error: type[Exception] = AttributeError) -> None:
    """Raises an error that says what to use, if this is one of those names."""
    if name in _BY_NAME:
        raise error(f"TransformerLens's `{name}` is not here; in its place use {_BY_NAME[name]}")


def naming_ours(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Does the same for a function's keywords."""
    own = inspect.signature(function).parameters.keys()

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        for name in sorted(keywords.keys() - own):
            refuse(name, TypeError)
        return function(*arguments, **keywords)

    return call


class NamesOurs:
    """Answers those names with that error."""

    def _missing(self, name: str) -> object:
        refuse(name)
        # This raises the usual error, or again that of a property.
        return object.__getattribute__(self, name)


# A type checker that saw this would let any name through.
setattr(NamesOurs, "__getattr__", NamesOurs._missing)  # noqa: B010
