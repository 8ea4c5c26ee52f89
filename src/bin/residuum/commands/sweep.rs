//! `sweep`: each head, neuron or layer in turn.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use residuum::{
    At, Columns, Example, Indices, Layout, SiteKind, Source,
    analysis::{Top, changes::SiteName, estimate, shards, top_cells},
    limits,
};
use serde_json::json;

use super::grid::{self, About};
use crate::{
    args::{
        TaskArgs, With, name,
        numbers::{at_least, between},
    },
    context::Context,
    output,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("estimating").args(["estimate", "top"]))]
pub struct Args {
    #[command(flatten)]
    task: TaskArgs,
    /// What is changed in each cell: head, q, k, v, pattern, attn, mlp, resid, neuron or a hook's name [default: head]
    #[arg(long)]
    site: Option<SiteName>,
    /// The positions: all, last, a list of positions, ranges and marks, `each` in turn, or each:A,B for a column each
    #[arg(long, value_name = "POSITIONS", default_value = "all", allow_hyphen_values = true)]
    at: Columns,
    /// Only these layers have cells
    #[arg(long, value_name = "LAYERS", default_value_t, allow_hyphen_values = true)]
    layers: Indices,
    /// Change this many layers together, centred on the cell's own
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = at_least(1))]
    window: usize,
    /// Keep the positions --at from attending to these, a layer at a time, or with --site head a head at a time
    #[arg(long, value_name = "KEYS", allow_hyphen_values = true, conflicts_with = "with")]
    knockout: Option<At>,
    /// Estimate every cell from gradients, in place of running it
    #[arg(long)]
    estimate: bool,
    /// Estimate every cell, and measure only the K largest, the close calls and a sample of the rest
    #[arg(long, value_name = "K", value_parser = at_least(1))]
    top: Option<usize>,
    /// For --top: how many of the other cells are measured [default: a quarter of K, and at least 5]
    #[arg(long, value_name = "N", requires = "top")]
    sample: Option<usize>,
    /// For --top: chooses that sample
    #[arg(long, default_value_t = 0, requires = "top")]
    seed: u64,
    /// Steps of integrated gradients; 1 is plain attribution patching
    #[arg(long, value_name = "N", default_value_t = 1, requires = "estimating")]
    #[arg(value_parser = between(1, limits::STEPS))]
    steps: usize,
    /// Compute only share I of N, for `merge`. I runs from 0 to N-1, or from 1 to N
    #[arg(long, value_name = "I/N", value_parser = share, requires = "out")]
    #[arg(conflicts_with_all = ["estimate", "top", "html"])]
    shard: Option<(usize, usize)>,
    /// The share's file. If it holds that share already, nothing is run
    #[arg(long, value_name = "FILE", requires = "shard")]
    out: Option<PathBuf>,
}

/// Schedulers count from 0 or from 1, so `N/N` is another name for `0/N`.
fn share(text: &str) -> Result<(usize, usize), &'static str> {
    let parse = || {
        let (index, count) = text.split_once('/')?;
        let (index, count): (usize, usize) = (index.parse().ok()?, count.parse().ok()?);
        Some((index.checked_rem(count).filter(|_| index <= count)?, count))
    };
    parse().ok_or("expected a share and the number of shares, such as 2/8")
}

impl Args {
    /// What each cell changes, where any new values come from, and those two in words.
    fn change(&self, context: &Context) -> Result<(Layout, Source, String)> {
        let settings = &context.global.settings;
        let Some(keys) = self.knockout.clone() else {
            let (site, with) = (self.site.unwrap_or_default(), self.task.with.unwrap_or_default());
            settings.resolve("site", site.to_string());
            settings.resolve("with", name(with));
            return Ok((site.layout(), with.into(), format!("site {site}, with {}", name(with))));
        };
        let words = format!("knockout of {keys}");
        let kind = self.site.map_or(SiteKind::AttnOut, SiteName::kind);
        ensure!(
            matches!(kind, SiteKind::AttnOut | SiteKind::Z),
            "a knockout is of whole layers, or with --site head of each head"
        );
        let layout = if kind == SiteKind::Z { Layout::knockout_by_head } else { Layout::knockout };
        // A knockout takes no values, and runs on the clean prompts.
        Ok((layout(keys), With::Zero.into(), words))
    }

    /// Refuses a knockout that can change nothing. Among several columns, the early ones may be such.
    fn check_knockout(&self, task: &[Example]) -> residuum::Result<()> {
        let (Some(keys), Columns::Together(queries)) = (&self.knockout, &self.at) else {
            return Ok(());
        };
        queries.check_sees(keys, task, Example::longest_continuation)
    }
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let (layout, source, change) = args.change(context)?;
    let layout = layout.at(args.at.clone()).layers(args.layers.clone()).window(args.window);
    let window = (args.window > 1).then(|| format!(", {} layers at a time", args.window));
    let title = format!(
        "{} in {}: {change}, at {}{}",
        if args.estimate { "Estimated change" } else { "Change" },
        name(args.task.metric),
        args.at,
        window.unwrap_or_default()
    );
    let about = |task: &[_]| About {
        estimate: args.estimate,
        fast: args.shard.is_some() && context.global.resources.fast,
        ..About::new(context, title, task)
    };

    if let Some((share, path)) = args.shard.zip(args.out.as_ref()) {
        let (computed, _, seconds) =
            context.experiment(&args.task, source, |experiment, task| {
                args.check_knockout(task)?;
                let grid = experiment.grid_of(&layout)?;
                let note = about(task).note(context, &experiment, path);
                shards::compute(&experiment, &grid, share, &note, path)
            })?;
        return output::report(
            context,
            json!({"computed": computed, "seconds": seconds}),
            |view| {
                let state = if computed {
                    format!("took {seconds:.2} s")
                } else {
                    "is done already".into()
                };
                view.text(format!("The share {state}"));
                Ok(())
            },
        );
    }
    let mut top = None;
    let (sweep, task, seconds) = context.experiment(&args.task, source, |experiment, task| {
        args.check_knockout(task)?;
        experiment.grid_of(&layout)?.fill(|cells| match args.top {
            Some(count) => {
                let search = Top::new(count).steps(args.steps).seed(args.seed);
                let search = args.sample.map_or(search, |sample| search.sample(sample));
                Ok(top.insert(top_cells(&experiment, cells, &search)?).measurements.clone())
            }
            None if args.estimate => {
                // `--fast` does nothing for an estimate, so this progress does not mention it.
                let progress = output::progress("running");
                estimate(&experiment.on_progress(&progress), cells, args.steps)
            }
            None => experiment.measure(cells),
        })
    })?;
    grid::report(context, &sweep, &about(&task), Some(seconds), top.as_ref())
}
