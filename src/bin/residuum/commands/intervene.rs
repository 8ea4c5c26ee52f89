//! `intervene`: some parts of the model, changed together.

use anyhow::{Result, ensure};
use residuum::{Source, Target};
use serde_json::json;

use crate::{
    args::{Changes, Part, TaskArgs, name},
    context::Context,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    task: TaskArgs,
    #[command(flatten)]
    changes: Changes,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let vector = args.changes.vector()?;
    let target = |(site, part)| {
        let whole = Target::new(site).at(args.changes.at.clone());
        let target = match part {
            Part::Whole => whole,
            Part::Head(head) => whole.head(head),
            Part::Neuron(neuron) => whole.neuron(neuron),
        };
        match &vector {
            Some(vector) => target.steer(&vector[..]),
            None => target,
        }
    };
    let cell: Vec<Target> = args.changes.parts().into_iter().map(target).collect();
    ensure!(!cell.is_empty(), "say what to change, with --heads, --layers or --neurons");
    // Steering takes no values, and runs on the clean prompts.
    let source =
        if vector.is_some() { Source::Zero } else { args.task.with.unwrap_or_default().into() };
    let (measured, task, seconds) =
        context.experiment(&args.task, source, |experiment| experiment.measure(&[cell]))?;
    output::check_finite(&measured)?;

    let (before, after) = (&measured.baseline, &measured.cells[0]);
    let mut json = json!({
        "baseline": before.mean, "metric": after.mean,
        "rows": measured.work.rows, "prompts": task.len(), "seconds": seconds,
    });
    if args.task.per_prompt {
        json["per_prompt"] = json!({"baseline": before.per_prompt, "metric": after.per_prompt});
    }
    output::report(context, json, |out| {
        writeln!(
            out,
            "{:<12} {:>10} {:>10} {:>10}",
            name(args.task.metric),
            "baseline",
            "changed",
            "effect"
        )?;
        let prompts = before.per_prompt.iter().zip(&after.per_prompt).enumerate();
        let rows = prompts.map(|(prompt, figures)| (format!("prompt {prompt}"), figures));
        for (label, (before, after)) in
            rows.chain([(format!("mean of {}", task.len()), (&before.mean, &after.mean))])
        {
            writeln!(out, "{label:<12} {before:>10.4} {after:>10.4} {:>+10.4}", after - before)?;
        }
        writeln!(out, "\n{} rows recomputed, {seconds:.2} s", measured.work.rows)
    })
}
