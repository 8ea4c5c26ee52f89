//! A task's figures, its groups' and its worst prompts.

use crate::{
    Example,
    analysis::{Evaluation, Performance},
    methods::prelude::*,
};

pub fn show_means(view: &mut View, found: &Evaluation) -> Result<()> {
    let count = |own: &Performance| own.metric.per_prompt.len();
    let row = |(name, own): (&str, &Performance)| {
        let mut cells = vec![count(own).to_string(), with_error(&own.metric)];
        cells.extend(own.accuracy.iter().map(with_error));
        cells.push(name.into());
        cells
    };
    let groups = found.groups.iter().map(|(name, own)| (name.as_str(), own));
    let metric = found.metric.to_string();
    let accuracy = found.all.accuracy.as_ref().map(|_| "accuracy");
    let group = (!found.groups.is_empty()).then_some("group");
    let columns = ["prompts", &metric].into_iter().chain(accuracy).chain(group);
    view.table("", columns, [("all", &found.all)].into_iter().chain(groups).map(row));

    let with_means = |figures: Figures, cells: Vec<&Performance>| {
        let figures = figures.value("prompts", cells.iter().map(|own| count(own)))?;
        let figures = figures.means(["metric", "error"], cells.iter().map(|own| &own.metric))?;
        let accuracies = cells.iter().filter_map(|own| own.accuracy.as_ref());
        match accuracy {
            Some(name) => figures.means([name, "accuracy_error"], accuracies),
            None => Ok(figures),
        }
    };
    view.add_figures(with_means(Figures::new(), vec![&found.all])?);
    if group.is_some() {
        let by_group = Figures::new().axis("group", found.groups.keys());
        view.add_figures(with_means(by_group, found.groups.values().collect())?);
    }
    Ok(())
}

pub fn show_prompts(
    view: &mut View,
    found: &Evaluation,
    task: &[Example],
    worst: usize,
    tokenizer: Option<&Tokenizer>,
) -> Result<()> {
    let values = &found.all.metric.per_prompt;
    let answer = |example: &Example| Some(decoded(tokenizer, example.answers.first()?));
    let row = |index: usize| {
        let (example, (token, probability)) = (&task[index], found.predictions[index]);
        let more = if example.answers.len() > 1 { " …" } else { "" };
        [
            index.to_string(),
            format!("{:.4}", values[index]),
            answer(example).map(|text| format!("\"{text}\"{more}")).unwrap_or_default(),
            format!("{} {probability:.3}", quoted(tokenizer, token)),
            end_of(tokenizer, &example.clean),
        ]
    };
    let listed = worst.min(task.len());
    if listed > 0 {
        let columns = ["prompt", &found.metric.to_string(), "answer", "likeliest next", "text"];
        let rows = found.worst_first().into_iter().take(listed).map(row);
        view.table(format!("The worst {}", counted(listed, "prompt")), columns, rows);
    }

    let predictions = || found.predictions.iter();
    let mut figures = (Figures::new().axis("prompt", 0..task.len()))
        .value("group", task.iter().map(|example| example.group.clone()))?
        .value("metric", values.iter().copied())?
        .value("text", task.iter().map(|example| decoded(tokenizer, &example.clean)))?
        .value("answer", task.iter().map(answer))?
        .value("likeliest_token", predictions().map(|&(id, _)| text_of(tokenizer, id)))?
        .value("probability", predictions().map(|&(_, probability)| probability))?;
    if let Some(accuracy) = &found.all.accuracy {
        figures = figures.value("accuracy", accuracy.per_prompt.iter().copied())?;
    }
    view.add_figures(figures);
    Ok(())
}
