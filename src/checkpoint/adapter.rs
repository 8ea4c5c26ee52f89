//! A LoRA adapter as peft saves it: its settings, its tensors, and the model that it belongs to.

use std::path::PathBuf;

use regex_lite::Regex;
use serde_json::{Value, json};

use super::{
    config::Config,
    formats::{self, Stored},
    repo::Repo,
    weight_files::USUAL_NAMES,
};
use crate::{Error, Result, limits, model::LowRank};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// What peft's wrappers put before the name of each module.
const PREFIX: &str = "base_model.model.";
const ADVICE: &str = "only plain LoRA is implemented; merge this adapter with peft's \
                      `merge_and_unload`, and save that model";

/// These describe training, or choose the modules, which show in the tensors. So do saved modules
/// and biases. The factors are saved in the same shapes whatever `fan_in_fan_out` says.
const IDLE: &str = "
    auto_mapping base_model_name_or_path revision task_type inference_mode peft_version lora_dropout
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias
    fan_in_fan_out megatron_core qalora_group_size eva_config runtime_config
";

impl Repo {
    /// This model under a LoRA adapter: a folder or a repository that peft saved.
    ///
    /// ```no_run
    /// use residuum::{Model, Repo};
    ///
    /// let base = Repo::open("HuggingFaceTB/SmolLM2-135M")?;
    /// let model = Model::from_repo(&base.with_adapter(Repo::open("my-adapter")?))?;
    /// # Ok::<(), residuum::Error>(())
    /// ```
    #[must_use]
    pub fn with_adapter(mut self, adapter: Self) -> Self {
        self.adapter = Some(adapter.into());
        self
    }

    /// The model that this adapter's config names, under this adapter.
    ///
    /// # Errors
    /// If it is no adapter, or names no model that can be opened.
    pub fn on_its_base(&self) -> Result<Self> {
        let config = Config::read(config_of(self)?)?;
        let advice = "give the model that it was trained on, and this as its adapter";
        let name =
            config.text_if_any(&["base_model_name_or_path"])?.filter(|name| !name.is_empty());
        let name =
            name.ok_or_else(|| config.invalid(format!("it names no base model; {advice}")))?;
        let revision = config.text_if_any(&["revision"])?.filter(|_| !PathBuf::from(name).exists());
        let name = revision.map_or(name.into(), |revision| format!("{name}@{revision}"));
        let base = self.open_another(&name);
        let base =
            base.map_err(|error| config.invalid(format!("its base is {error}; {advice}")))?;
        Ok(base.with_adapter(self.clone()))
    }

    /// The repository of the weights, and that of any adapter.
    pub(super) fn base_and_adapter(&self) -> Result<(Self, Option<Self>)> {
        let own = self.find_optional(CONFIG)?;
        match (&self.adapter, own) {
            (None, None) => Ok((self.clone(), None)),
            (Some(adapter), None) => Ok((self.clone(), Some((**adapter).clone()))),
            (Some(_), Some(own)) => {
                Err(Error::file(&own, "the base model has an adapter already, and takes only one"))
            }
            // As in transformers, weights beside an adapter on the hub are passed over. They are
            // usually the merged ones.
            (None, Some(_)) if self.is_folder() && self.find(&USUAL_NAMES)?.is_some() => {
                Ok((self.clone(), Some(self.clone())))
            }
            (None, Some(_)) => self.on_its_base()?.base_and_adapter(),
        }
    }
}

fn config_of(repo: &Repo) -> Result<PathBuf> {
    let problem = format!("there is no {CONFIG}; expected a LoRA adapter that peft saved");
    Ok(repo.find(&[CONFIG])?.ok_or_else(|| Error::file(repo.location(), problem))?.1)
}

/// A number that may differ by module.
struct ByModule {
    patterns: Vec<(Regex, f64)>,
    usual: f64,
}

impl ByModule {
    fn read(config: &Config, usual: &str, patterns: &str) -> Result<Self> {
        let one = |(pattern, value): (&String, &Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok();
            regex.zip(value.as_f64()).ok_or_else(|| {
                config.unsupported(patterns, &**pattern, "expected a plain pattern, and a number")
            })
        };
        let patterns = config.inner(patterns)?.values.iter().map(one).collect::<Result<_>>()?;
        Ok(Self { patterns, usual: config.non_negative(&[usual], 8.0)? })
    }

    fn of(&self, module: &str) -> f64 {
        let found = self.patterns.iter().find(|(pattern, _)| pattern.is_match(module));
        found.map_or(self.usual, |&(_, value)| value)
    }
}

pub(super) struct Adapter {
    /// The factors, and the tensors that take the place of the model's own.
    tensors: Vec<Stored>,
    ranks: ByModule,
    alphas: ByModule,
    is_rank_stabilized: bool,
}

impl Adapter {
    /// `open` lists a file's tensors.
    pub fn read(repo: &Repo, open: formats::Open) -> Result<Self> {
        let config = Config::read(config_of(repo)?)?;
        if config.text(&["peft_type"], None)? != "LORA" {
            return Err(config.refuse("peft_type", ADVICE));
        }
        // The other ways to start change the base model's weights too.
        let starts = json!([null, true, false, "gaussian", "eva", "orthogonal"]);
        if !starts.as_array().is_some_and(|all| all.contains(config.value("init_lora_weights"))) {
            return Err(config.refuse("init_lora_weights", ADVICE));
        }
        let ranks = ByModule::read(&config, "r", "rank_pattern")?;
        let alphas = ByModule::read(&config, "lora_alpha", "alpha_pattern")?;
        let is_rank_stabilized = config.flag("use_rslora", false)?;
        config.ignore(IDLE);
        // Each release of peft adds variants, all of which are saved, and most of them as off.
        let is_off = |value: &Value| [json!(false), json!({}), json!([])].contains(value);
        config
            .values
            .iter()
            .filter(|(_, value)| is_off(value))
            .for_each(|(key, _)| config.ignore(key));
        config.finish(ADVICE)?;

        let missing = format!("the adapter has no weights; expected {}", WEIGHTS.join(" or "));
        let (_, file) = repo.find(&WEIGHTS)?.ok_or_else(|| config.invalid(missing))?;
        let tensors = Vec::from_iter(open(&file)?.into_values());
        if tensors.is_empty() {
            return Err(Error::file(&file, "the adapter has no tensors"));
        }
        Ok(Self { tensors, ranks, alphas, is_rank_stabilized })
    }

    /// Each tensor, after the name that it would have in the model's own checkpoint.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Stored)> {
        let name =
            |name: &str| name.strip_prefix(PREFIX).unwrap_or(name).replace(".base_layer.", ".");
        self.tensors.iter().map(move |tensor| (name(&tensor.name), tensor.clone()))
    }

    /// The tokens in a table of embeddings that it has saved. A fine-tune may have added some.
    pub fn vocabulary(&self) -> Option<usize> {
        let tables = ["embed_tokens.weight", "embed_in.weight", "wte.weight", "lm_head.weight"];
        let (_, table) =
            self.tensors().find(|(name, _)| tables.iter().any(|end| name.ends_with(end)))?;
        table.shape.first().copied()
    }

    /// The rank of a factor's module.
    pub fn rank_of(&self, factor: &Stored) -> Result<usize> {
        let rank = self.ranks.of(module_of(factor)) as usize;
        limits::check(format_args!("the rank of `{}`", factor.name), rank, limits::WIDTH)?;
        Ok(rank.max(1))
    }

    /// The update `scale · B · A`, from `A` of `[rank, inputs]` and `B` of `[outputs, rank]`.
    pub fn update(&self, a: &Stored, b: &Stored) -> Result<LowRank> {
        let rank = self.rank_of(a)?;
        let divisor = if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        let scale = self.alphas.of(module_of(a)) / divisor;
        let by_rank = a.to_vec()?;
        let inputs = by_rank.len() / rank;
        let of_inputs = (0..by_rank.len()).map(|at| by_rank[at % rank * inputs + at / rank]);
        let of_outputs = b.to_vec()?.into_iter().map(|value| (scale * f64::from(value)) as f32);
        Ok(LowRank { rank, of_inputs: of_inputs.collect(), of_outputs: of_outputs.collect() })
    }
}

/// The name of a factor's module, as peft matches it against patterns.
fn module_of(factor: &Stored) -> &str {
    let name = factor.name.strip_prefix(PREFIX).unwrap_or(&factor.name);
    name.rsplit_once(".lora_").map_or(name, |(module, _)| module)
}
