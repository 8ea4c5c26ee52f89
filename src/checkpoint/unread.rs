//! The keys of `config.json` that a family has not read.
//!
//! Of the keys that transformers' classes for our families read, each is honoured, or listed here.
//! Any other key cannot change what those classes compute, and fine-tunes carry many. That does not
//! hold for a model with code of its own, so there such a key is refused.

use serde_json::json;

use super::config::Config;
use crate::Result;

/// These describe training, storage, other heads, or the defaults of a sampler. A bias shows in the
/// tensors, where one that has no place is refused.
const IDLE: &str = "
    _* *_version unsloth_* transformers.js_config architectures auto_map custom_pipelines
    model_type model_name name_or_path tokenizer_class tokenizer_name processor_class
    dtype torch_dtype use_bfloat16 torchscript tf_legacy_loss reorder_and_upcast_attn fusion_config
    *_implementation use_cache return_dict output_* chunk_size_feed_forward pretraining_tp
    gradient_checkpointing init_std initializer_* *dropout *dropout_prob *_pdrop layerdrop
    router_aux_loss_coef router_jitter_noise
    *_token_id *_token_index mm_tokens_per_image vision_config
    summary_* id2label label2id num_labels problem_type finetuning_task task_specific_params prefix
    is_decoder tie_encoder_decoder lm_head_bias mlp_bias
    n_ctx max_sequence_length seq_length original_max_position_embeddings max_window_layers
    max_length min_length do_sample early_stopping num_beams num_beam_groups temperature top_k top_p
    typical_p *_penalty *no_repeat_ngram_size bad_words_ids num_return_sequences
    return_dict_in_generate remove_invalid_values *suppress_tokens
";

impl Config {
    /// Whether `auto_map` names Python code for the model, which lies in its repository.
    pub(super) fn has_remote_code(&self) -> bool {
        let classes = self.value("auto_map").as_object().into_iter().flatten();
        classes
            .map(|(class, _)| &**class)
            .any(|class| class.starts_with("AutoModel") || class == "AutoConfig")
    }

    /// Accounts for every key that the family has not read.
    pub(super) fn finish_model(&self) -> Result<()> {
        // Other programs that run these checkpoints read some of these, even where transformers does not.
        self.only_if_unread(json!({
            "quantization_config": null, "quantization": null, "compression_config": null,
            "configuration_files": null, "per_layer_config": {}, "pruned_heads": {},
            "add_cross_attention": false, "is_encoder_decoder": false,
            "is_causal": true, "use_bidirectional_attention": false,
            "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
            "alibi": false, "rope_interleaved": false, "rope_traditional": false, "clip_qkv": null,
            "attn_logit_softcapping": null, "final_logit_softcapping": null, "logit_scale": 1,
            "attention_chunk_size": null, "dual_chunk_attention_config": null,
            "num_experts": null, "num_local_experts": null,
        }))?;
        if self.has_remote_code() {
            // Phi-4-mini's config has the first two, and Qwen's have the third.
            self.only_if_unread(
                json!({"full_attn_mod": 1, "interpolate_factor": 1, "use_mrope": false}),
            )?;
            self.ignore(IDLE);
        } else {
            self.ignore("*");
        }
        self.finish(REMOTE_CODE)
    }

    /// Notes a setting that contradicts the one in use, and that transformers passes over too.
    pub(super) fn overrule(&self, name: &str, why: &str) -> Result<()> {
        if self.has_remote_code() {
            return Err(self.refuse(name, REMOTE_CODE));
        }
        log::warn!(
            "{}: `{name}` is ignored, as transformers ignores it {why}",
            self.path.display()
        );
        Ok(())
    }
}

const REMOTE_CODE: &str = "the code that `auto_map` names may read it, and that code is not run. \
    To read the model as its `model_type` says, remove this key or `auto_map` from a copy of the config";
