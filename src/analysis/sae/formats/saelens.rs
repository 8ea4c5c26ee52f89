//! The `cfg.json` of SAELens, in any release.

use serde_json::{Value, json};

use super::{Activation, Description, Library, Role, UNKNOWN_KEY, size_if_any};
use crate::{
    Result,
    analysis::sae::{coder::Normalization, hooks::Hook, origin::Origin},
    config::Config,
};

/// Before version 6, a config held every setting of the run that trained it. These shaped the
/// weights, and say nothing of how to use them.
const IDLE: &str = "
    id neuronpedia_id run_name seed verbose logger log_* wandb_* *_path *device dtype autocast* compile_*
    *_compilation_mode resume* n_checkpoints save_final_checkpoint eval_* n_eval_* hook_eval
    hook_point_eval hook_layer hook_layer_out hook_point_layer
    dataset_* streaming is_dataset_tokenized use_cached_activations use_chat_formatting
    disable_concat_sequences sequence_separator_token activations_mixing_fraction prefetch_llm_batches
    *_in_buffer tokens_per_buffer store_batch_size* train_batch_size* *training_tokens
    n_batches_for_norm_estimate finetuning_method finetuning_tokens
    lr lr_* adam_* n_restart_cycles *_coefficient *_warm_up_steps lp_norm target_l0 noise_scale
    mse_loss_normalization scale_sparsity_penalty_by_decoder_norm use_ghost_grads use_sparse_activations
    dead_feature_* feature_sampling_* feature_reinit_scale resample_batches jumprelu_*
    b_dec_init_method decoder_*init decoder_*init_norm init_encoder_as_decoder_transpose
    normalize_sae_decoder
";

pub(super) fn read(stated: &Config) -> Result<Description> {
    // Version 6 moved what concerns the model into `metadata`. Users may keep anything there, and
    // SAELens computes nothing from it, so its other keys pass.
    let is_before_6 = !stated.has("metadata");
    stated.inner("metadata")?;
    let config = stated.with_defaults(stated.value("metadata"));
    config.ignore(IDLE);
    config.only(&json!({
        "hook_head_index": null, "hook_point_head_index": null, "hook_head_index_out": null,
        "finetuning_scaling_factor": false, "model_kwargs": {},
        "is_transcoder": false, "transcode": false, "skip_connection": false, "signed": false,
    }))?;
    // A row of `z` holds the heads side by side here, which is what `hook_z` asks for.
    if !matches!(config.text(&["reshape_activations"], Some("none"))?, "none" | "hook_z") {
        return Err(config.refuse("reshape_activations", "expected none or hook_z"));
    }

    let architecture = config.text(&["architecture"], Some("standard"))?;
    let stem = architecture.strip_suffix("transcoder");
    let without_skip = stem.and_then(|stem| stem.strip_suffix("skip_"));
    let activation =
        activation(&config, without_skip.or(stem).unwrap_or(architecture), stem.is_some())?;
    let [input, output] = [
        Hook::first_of(&config, &["hf_hook_name", "hook_name", "hook_point"])?,
        Hook::first_of(&config, &["hf_hook_name_out", "hook_name_out"])?,
    ];
    let width = size_if_any(&config, "d_in")?;
    config.only(&json!({"d_out": width.or(size_if_any(&config, "d_out")?)}))?;
    let by_factor = size_if_any(&config, "expansion_factor")?.zip(width);
    let features = size_if_any(&config, "d_sae")?;
    let features = features.or(by_factor.map(|(factor, width)| factor.saturating_mul(width)));
    if !matches!(activation, Activation::TopK(_)) {
        config.only(&json!({"rescale_acts_by_decoder_norm": false}))?;
    }
    let (normalization, lacks_factor) = normalization(&config)?;
    let role = match (stem, output) {
        (Some(_), Some(output)) => {
            config.only(&json!({"apply_b_dec_to_input": false}))?;
            if lacks_factor || normalization != Normalization::None {
                return Err(config.refuse("normalize_activations", "a transcoder takes only none"));
            }
            Role::Transcoder(output)
        }
        (Some(_), None) => return Err(config.invalid("a transcoder needs `hook_name_out`".into())),
        (None, Some(output)) if input.as_ref().is_none_or(|input| input.site != output.site) => {
            return Err(output.refuse("an autoencoder predicts the site that it reads"));
        }
        (None, _) => Role::Autoencoder,
    };
    let mut origin = Origin::of_saelens(&config)?;
    origin.prepends_bos = origin.prepends_bos.or(is_before_6.then_some(true));
    Ok(Description {
        role,
        input,
        sizes: [width, features],
        has_skip: Some(without_skip.is_some()),
        subtracts: config.flag("apply_b_dec_to_input", stem.is_none())?,
        rescales: config.flag("rescale_acts_by_decoder_norm", false)?,
        normalization,
        lacks_factor,
        origin,
        ..Description::plain(Library::SaeLens, activation, config.clone())
    })
}

/// `kind` is the architecture, less any words that make it a transcoder's.
fn activation(config: &Config, kind: &str, transcodes: bool) -> Result<Activation> {
    // Before version 6, TopK was an activation function of the standard architecture.
    let names = ["activation_fn_str", "activation_fn"];
    let is_top_k = match config.get(&names)? {
        Some((name, function)) if function != "relu" && function != "topk" => {
            return Err(config.refuse(name, "expected relu or topk"));
        }
        found => found.is_some_and(|(_, function)| function == "topk"),
    };
    let arguments = config.inner("activation_fn_kwargs")?;
    arguments.only(&json!({"signed": false}))?;
    arguments.ignore("k");
    arguments.finish(UNKNOWN_KEY)?;
    let top_k = || config.size(&["k", "activation_fn_kwargs.k"], None, usize::MAX);
    Ok(match (kind, transcodes, is_top_k) {
        ("topk", false, _) | ("topk_", true, _) | ("standard", false, true) => {
            Activation::TopK(top_k()?)
        }
        ("standard", false, false) | ("", true, false) => Activation::Relu,
        ("jumprelu", false, false) | ("jumprelu_", true, false) => Activation::JumpRelu,
        ("gated", false, false) => Activation::Gated,
        _ => {
            let supported = "expected standard, topk, jumprelu, gated, transcoder or skip_transcoder, \
                             the last two with or without topk_ or jumprelu_ before them. Only the \
                             first two may have topk as their activation function";
            return Err(config.refuse("architecture", supported));
        }
    })
}

/// How each row is normalised, and whether all were scaled by one factor instead.
fn normalization(config: &Config) -> Result<(Normalization, bool)> {
    const KEY: &str = "normalize_activations";
    let name = match config.value(KEY) {
        Value::Null | Value::Bool(false) => "none",
        Value::Bool(true) => "expected_average_only_in",
        other => other.as_str().unwrap_or_default(),
    };
    Ok(match name {
        "none" => (Normalization::None, false),
        "expected_average_only_in" => (Normalization::None, true),
        "constant_norm_rescale" => (Normalization::ConstantNorm, false),
        "layer_norm" => (Normalization::LayerNorm, false),
        "covariance_whitening" => {
            let advice = "this is a checkpoint from the middle of training; open the final \
                          autoencoder, whose weights include the whitening";
            return Err(config.refuse(KEY, advice));
        }
        _ => {
            let supported =
                "expected none, expected_average_only_in, constant_norm_rescale or layer_norm";
            return Err(config.refuse(KEY, supported));
        }
    })
}
