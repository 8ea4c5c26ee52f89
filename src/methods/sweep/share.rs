//! `--shard`: one share of a sweep, for `merge`.

use std::{fmt, path::Path, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::Map;

use super::Plan;
use crate::{
    analysis::shards,
    methods::{call::settings_of, prelude::*},
    report::PromptLabels,
};

/// A share, counted from 0, and the number of shares. It is typed as `2/8`.
#[derive(Clone, Copy, Debug)]
pub struct Shard(pub usize, pub usize);

/// Schedulers count from 0 or from 1, so `N/N` is another name for `0/N`.
impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (index, count) = text.split_once('/')?;
            let (index, count): (usize, usize) = (index.parse().ok()?, count.parse().ok()?);
            Some(Self(index.checked_rem(count).filter(|_| index <= count)?, count))
        };
        parse().ok_or_else(|| {
            Error::Input("expected a share and the number of shares, such as 2/8".into())
        })
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.0, self.1)
    }
}

parsed_argument!(Shard, Text, "I/N");

/// What a sweep's figures do not say of it. Shares carry it to `merge`.
#[derive(Deserialize, Serialize)]
pub struct Note {
    pub model: String,
    pub title: String,
    /// Whether the last axis is positions. It matters only for shares that do not name their axes.
    pub each: bool,
    pub prompts: usize,
    /// Whether the shares were computed under `--fast`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fast: bool,
    /// Shares of version 0.1 lack this and the settings.
    pub labels: Option<PromptLabels>,
    /// In a sweep of weights, what else differs between the two models.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub also_differs: Option<Vec<String>>,
    /// What was asked of the command that computed the figures.
    #[serde(default)]
    pub settings: Map<String, Value>,
}

pub(super) fn compute(
    workspace: &Workspace,
    plan: &Plan,
    Shard(index, count): Shard,
    path: &Path,
) -> Result<Outcome> {
    let mut settings = settings_of(workspace, plan.request);
    settings
        .extend(plan.resolved.iter().map(|(name, value)| ((*name).into(), value.as_str().into())));
    let measured = workspace.experiment(&plan.request.measuring, plan.source, |experiment| {
        let (grid, task, tokenizer) =
            (plan.grid(experiment)?, experiment.task(), workspace.tokenizer().ok());
        // The labels may take a run, which a share that is done can spare. If that run fails, the
        // share's own will too, and its refusal is the one that names enough memory.
        let labels = (!path.exists())
            .then(|| PromptLabels::of_experiment(experiment, tokenizer).ok())
            .flatten();
        let note = Note {
            model: workspace.name().display().to_string(),
            title: plan.title.clone(),
            each: false,
            prompts: task.len(),
            fast: workspace.fast().is_some(),
            labels: labels.or_else(|| Some(PromptLabels::new(task, tokenizer))),
            also_differs: plan.also_differs(experiment),
            settings,
        };
        shards::compute(experiment, &grid, (index, count), &json!(note).to_string(), path)
    })?;

    let mut outcome = measured.outcome();
    outcome.set("computed", measured.found);
    let state = if measured.found {
        format!("took {:.2} s", measured.seconds)
    } else {
        "is done already".into()
    };
    outcome.view.text(format!("The share {state}"));
    Ok(outcome)
}
