//! The hash by which the shares of one sweep know each other.
//!
//! Stored shares hold it, so the text that is hashed must stay the same, letter for letter. That is
//! why structs are spelled out here and not printed with `Debug`, whose output changes with any new
//! or renamed field. `tests/analysis/shards.rs` pins the hash, with every variant that is printed.

use xxhash_rust::xxh3::Xxh3;

use crate::{Arithmetic, Error, Example, Experiment, Grid, Metric, Result, Source, Target};

/// Hashes everything that a sweep's figures depend on. The version of the `arithmetic` is the seed,
/// and a seed of 0 gives the unseeded hash that the first release stored.
pub(super) fn hash(experiment: &Experiment, grid: &Grid, arithmetic: u64) -> Result<String> {
    let Some(metric) = experiment.chosen_metric() else {
        let problem = "a sweep with a custom metric cannot be cut into shares, \
                       since nothing could tell whether they all used the same one";
        return Err(Error::Input(problem.into()));
    };
    let mut hasher = Xxh3::with_seed(arithmetic);
    for Example { clean, corrupt, answers, foils, marks, spans, group, .. } in experiment.task() {
        hasher.update(format!("{:?}", (clean, corrupt, answers, foils, marks, group)).as_bytes());
        if !spans.is_empty() {
            hasher.update(format!("{spans:?}").as_bytes());
        }
    }
    let targets = grid.cells.iter().flatten().chain(experiment.model().changes());
    let names_reply = targets
        .flat_map(Target::places)
        .any(|at| at.names_generated() && at.to_string().contains("reply"));
    for Example { marked_corrupt, reply, .. } in experiment.task() {
        let marks = marked_corrupt.as_ref().map(|own| (&own.marks, &own.spans));
        if let Some(marks) = marks.filter(|(marks, spans)| marks.len() + spans.len() > 0) {
            hasher.update(format!(" corrupt {marks:?}").as_bytes());
        }
        // The tokens settle where a reply lies, but for how much of it was prefilled.
        if let Some(reply) = reply.as_ref().filter(|_| names_reply) {
            hasher.update(format!(" reply {reply:?}").as_bytes());
        }
    }
    for cell in &grid.cells {
        let targets: Vec<String> = cell.iter().map(describe).collect();
        hasher.update(format!("[{}]", targets.join(", ")).as_bytes());
    }
    for target in experiment.model().changes() {
        hasher.update(format!("under {}", describe(target)).as_bytes());
    }
    let model = experiment.model().fingerprint();
    let source = experiment.chosen_source();
    let per_prompt = experiment.is_per_prompt();
    hasher.update(format!("{model} {source:?} {metric:?} {per_prompt}").as_bytes());
    if let Some(other) = experiment.chosen_other() {
        hasher.update(format!(" and {}", other.fingerprint()).as_bytes());
    }
    // The first release took one mean over all positions, and counted a chat template's losses.
    if source == Source::Mean {
        hasher.update(b" apart from the first position");
    }
    for Example { template, .. } in experiment.task() {
        if matches!(metric, Metric::Loss(_)) && !template.is_empty() {
            hasher.update(format!(" without {template:?}").as_bytes());
        }
    }
    if experiment.is_fast() || experiment.model().arithmetic() != Arithmetic::F32 {
        hasher.update(
            format!(" skipping {} {}", experiment.is_fast(), experiment.model().arithmetic())
                .as_bytes(),
        );
    }
    Ok(format!("{:032x}", hasher.digest128()))
}

fn describe(target: &Target) -> String {
    let site = target.site();
    let site = format!("Site {{ kind: {:?}, layer: {} }}", site.kind(), site.layer().unwrap_or(0));
    let part = match (target.chosen_head(), target.chosen_neuron()) {
        (Some(head), _) => format!("Head({head})"),
        (_, Some(neuron)) => format!("Neuron({neuron})"),
        _ => "Whole".to_owned(),
    };
    let change = target.verb();
    let positions = target.positions();
    let within = target.chosen_subspace().map(|it| format!(" within {it:?}")).unwrap_or_default();
    format!(
        "Target {{ site: {site}, part: {part}, at: {positions:?}, change: {change:?} }}{within}"
    )
}

#[cfg(test)]
#[test]
fn another_version_of_the_arithmetic_gives_another_hash() {
    let model = crate::Model::load("tests/reference/tiny/gpt2-relu").unwrap();
    let task = [Example::new([5, 6])];
    let experiment = Experiment::new(&model, &task);
    let grid = experiment.grid(&crate::GridLayout::sites(crate::SiteKind::Z)).unwrap();
    assert_ne!(hash(&experiment, &grid, 0).unwrap(), hash(&experiment, &grid, 1).unwrap());
}
