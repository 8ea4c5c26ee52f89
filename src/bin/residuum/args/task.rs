//! A task, and what is measured on it.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use residuum::{At, Metric, Source};

use super::{Answers, Prompts, name};

#[derive(Args)]
pub struct TaskArgs {
    #[command(flatten)]
    pub prompts: Prompts,
    #[command(flatten)]
    pub answers: Answers,
    /// Where the new values come from [default: corrupt]
    #[arg(long, value_enum)]
    pub with: Option<With>,
    /// What is measured
    #[arg(long, value_enum, default_value_t = MetricName::LogitDiff)]
    pub metric: MetricName,
    /// For `--metric loss`: the positions from which the next token is predicted
    #[arg(long, value_name = "POSITIONS", allow_hyphen_values = true)]
    pub loss_at: Option<At>,
    /// Report each prompt's figures beside their mean
    #[arg(long)]
    pub per_prompt: bool,
}

impl TaskArgs {
    pub fn metric(&self) -> Result<Metric> {
        self.metric.metric(self.loss_at.as_ref())
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum MetricName {
    /// The answer's logit minus the foil's, at the last token
    LogitDiff,
    /// The log probability of the whole answer
    Logprob,
    /// KL(clean ‖ changed) of the last token's prediction, in nats
    Kl,
    /// The mean next-token loss
    Loss,
    /// The answers' total probability
    Prob,
    /// The answers' total probability minus the foils'
    ProbDiff,
    /// Whether the best answer beats the best foil, or with no foil every token
    Accuracy,
    /// The best answer's rank among all tokens, from 1
    Rank,
}

impl MetricName {
    pub fn metric(self, loss_at: Option<&At>) -> Result<Metric> {
        let Some(at) = loss_at else { return Ok(name(self).parse()?) };
        ensure!(self == Self::Loss, "--loss-at needs --metric loss");
        Ok(Metric::Loss(at.clone()))
    }
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum With {
    /// Zeros
    Zero,
    /// The mean over the clean prompts' tokens; the first position has its own
    Mean,
    /// The corrupt prompt's values
    #[default]
    Corrupt,
    /// Each position's mean over the corrupt prompts of the same group, or else length
    CorruptMean,
    /// The clean prompt's values, put into the corrupt prompt
    Clean,
}

impl From<With> for Source {
    fn from(with: With) -> Self {
        match with {
            With::Zero => Self::Zero,
            With::Mean => Self::Mean,
            With::Corrupt => Self::Corrupt,
            With::CorruptMean => Self::CorruptMean,
            With::Clean => Self::Clean,
        }
    }
}
