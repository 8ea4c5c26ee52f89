//! Sweeps and metrics, against their definitions written out on the plain model.

use std::sync::Mutex;

use residuum::{
    At, Example, Experiment, Metric, Model, Place, Site, SiteKind, Source, Target, reference,
};

use crate::common::{Random, Spec, distance};

/// Four pairs of two lengths, which differ from position 2 on.
pub fn task(random: &mut Random, vocab: usize) -> Vec<Example> {
    let example = |len: usize| {
        let clean = random.tokens(len, vocab);
        let corrupt = [&clean[..2], &random.tokens(len - 2, vocab)].concat();
        let mut example = Example::new(clean).corrupt(corrupt).answer([1]).answer([4]).foil([2]);
        example.marks.insert("S".into(), 3);
        example
    };
    [6, 8, 6, 8].map(example).into()
}

fn record(model: &Model, tokens: &[u32], wanted: Site) -> reference::Table {
    let mut table = Vec::new();
    let hook = |site: Site, rows: &mut [&mut [f64]]| {
        table.extend(rows.iter().filter(|_| site == wanted).map(|row| row.to_vec()))
    };
    reference::forward(model, tokens, hook).unwrap();
    table
}

fn average(rows: &[Vec<f64>]) -> Vec<f64> {
    (0..rows[0].len())
        .map(|column| rows.iter().map(|row| row[column]).sum::<f64>() / rows.len() as f64)
        .collect()
}

fn log_softmax(logits: &[f64]) -> Vec<f64> {
    let total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
    logits.iter().map(|logit| logit - total).collect()
}

/// One cell of a sweep, by full passes.
struct Definition<'a> {
    model: &'a Model,
    task: &'a [Example],
    source: Source,
    site: Site,
    head: Option<usize>,
    /// Which of a prompt's positions are changed, given its length.
    at: &'a dyn Fn(usize, usize) -> bool,
}

impl Definition<'_> {
    /// The log probabilities at each position of an example's prompt and some tokens after it.
    fn predict(&self, example: &Example, after: &[u32]) -> reference::Table {
        let [clean, corrupt] = [&example.clean, example.corrupt.as_ref().unwrap()]
            .map(|prompt| [prompt, after].concat());
        let record = |tokens: &[u32]| record(self.model, tokens, self.site);
        let (len, own) = (example.clean.len(), record(&clean));
        let values = match self.source {
            Source::Zero => vec![vec![0.0; own[0].len()]; own.len()],
            Source::Mean => {
                let tables: Vec<_> = self.task.iter().map(|e| record(&e.clean)).collect();
                let later = tables.iter().flat_map(|table| table[1..].to_vec());
                let mut means = vec![average(&later.collect::<Vec<_>>()); own.len()];
                means[0] =
                    average(&tables.iter().map(|table| table[0].clone()).collect::<Vec<_>>());
                means
            }
            Source::CorruptMean => {
                let alike =
                    self.task.iter().filter(|e| e.group == example.group && e.clean.len() == len);
                let tables: Vec<_> = alike.map(|e| record(e.corrupt.as_ref().unwrap())).collect();
                (0..len)
                    .map(|p| {
                        average(&tables.iter().map(|table| table[p].clone()).collect::<Vec<_>>())
                    })
                    .collect()
            }
            Source::Clean => own,
            _ => record(&corrupt),
        };
        let hook = |site: Site, rows: &mut [&mut [f64]]| {
            for (position, (row, new)) in rows.iter_mut().zip(&values).enumerate() {
                if site == self.site && (self.at)(position, len) {
                    let size = row.len() / site.heads(self.model.dims()).unwrap_or(1);
                    let columns = self.head.map_or(0..size, |head| head * size..(head + 1) * size);
                    row[columns.clone()].copy_from_slice(&new[columns]);
                }
            }
        };
        let tokens = if self.source == Source::Clean { corrupt } else { clean };
        reference::forward(self.model, &tokens, hook)
            .unwrap()
            .iter()
            .map(|row| log_softmax(row))
            .collect()
    }

    fn figure(&self, example: &Example, metric: &Metric) -> f64 {
        let (last, rows) = (example.clean.len() - 1, self.predict(example, &[]));
        let mean = |tokens: &[Vec<u32>]| {
            tokens.iter().map(|t| rows[last][t[0] as usize]).sum::<f64>() / tokens.len() as f64
        };
        let tokens = if self.source == Source::Clean {
            example.corrupt.as_ref().unwrap()
        } else {
            &example.clean
        };
        let loss = |at: &[usize]| {
            -at.iter().map(|&p| rows[p][tokens[p + 1] as usize]).sum::<f64>() / at.len() as f64
        };
        match metric {
            Metric::LogitDiff => mean(&example.answers) - mean(&example.foils),
            Metric::Kl => {
                let clean = log_softmax(
                    &reference::forward(self.model, &example.clean, |_, _| {}).unwrap()[last],
                );
                clean.iter().zip(&rows[last]).map(|(p, q)| p.exp() * (p - q)).sum()
            }
            Metric::Loss(At::All) => loss(&(0..last).collect::<Vec<_>>()),
            Metric::Loss(_) => loss(&[3, last - 1]),
            _ => {
                let probability = |answer: &Vec<u32>| {
                    let rows = self.predict(example, &answer[..answer.len() - 1]);
                    answer
                        .iter()
                        .zip(&rows[last..])
                        .map(|(&token, row)| row[token as usize])
                        .sum::<f64>()
                        .exp()
                };
                example.answers.iter().map(probability).sum::<f64>().ln()
            }
        }
    }

    #[track_caller]
    fn assert_matches(&self, found: &residuum::Figure, metric: &Metric) {
        let exact: Vec<f64> =
            self.task.iter().map(|example| self.figure(example, metric)).collect();
        let mean = exact.iter().sum::<f64>() / exact.len() as f64;
        let error = distance(&found.per_prompt, &exact).max((found.mean - mean).abs());
        assert!(
            error < 1e-5,
            "{metric:?} with {:?} at {} {:?}: {found:?} against {exact:?}",
            self.source,
            self.site,
            self.head
        );
    }
}

const SOURCES: [Source; 5] =
    [Source::Zero, Source::Mean, Source::Corrupt, Source::CorruptMean, Source::Clean];

#[test]
fn a_sweep_of_any_site_source_and_positions_matches_its_definition() {
    use SiteKind::*;
    let model = &Spec::tiny("qwen3").model();
    let task = &task(&mut Random::new(0), 45);
    type Chosen<'a> = &'a dyn Fn(usize, usize) -> bool;
    let places: [(&str, Chosen); 3] = [
        ("all", &|_, _| true),
        ("last", &|p, len| p + 1 == len),
        ("1, S,-2", &|p, len| [1, 3, len - 2].contains(&p)),
    ];
    for (number, kind) in [Z, Q, K, V, Pattern, AttnOut, MlpOut, ResidPre].into_iter().enumerate() {
        for (turn, source) in
            SOURCES.into_iter().enumerate().filter(|&(_, s)| (kind, s) != (Pattern, Source::Mean))
        {
            let (text, at) = places[(number + turn) % 3];
            let sweep = Experiment::new(model, task)
                .source(source)
                .per_prompt(true)
                .sweep(kind, &text.parse().unwrap())
                .unwrap();
            let heads = kind.heads(model.dims());
            assert_eq!(sweep.shape, [3].into_iter().chain(heads).collect::<Vec<_>>());
            for layer in 0..3 {
                let head = heads.map(|heads| (layer + turn) % heads);
                let cell = sweep.get(&[layer].into_iter().chain(head).collect::<Vec<_>>()).unwrap();
                Definition { model, task, source, site: kind.at(layer), head, at }
                    .assert_matches(cell, &Metric::LogitDiff);
            }
        }
    }
}

#[test]
fn each_metric_matches_its_definition() {
    let model = &Spec::tiny("gpt2").model();
    let mut task = task(&mut Random::new(1), 45);
    task[1].answers = vec![vec![7, 8, 9], vec![7, 8, 3], vec![5], vec![6, 1]];
    task[2].answers = vec![vec![3, 3]];
    (task[0].group, task[2].group) = (Some("a".into()), Some("b".into()));
    let marked = Metric::Loss(At::Places(vec![Place::Index(-2), Place::Mark("S".into())]));
    for (metric, source) in [Metric::LogProb, Metric::Kl, Metric::Loss(At::All), marked]
        .iter()
        .flat_map(|m| SOURCES.map(|s| (m, s)))
    {
        let (site, experiment) = (
            SiteKind::Z.at(1),
            Experiment::new(model, &task).source(source).metric(metric.clone()),
        );
        let cells =
            [vec![Target::new(site).head(2)], vec![Target::new(site).head(2).at(At::last())]];
        let found = experiment.per_prompt(true).measure(&cells).unwrap();
        let definition =
            Definition { model, task: &task, source, site, head: Some(2), at: &|_, _| true };
        definition.assert_matches(&found.cells[0], metric);
        Definition { at: &|p, len| p + 1 == len, ..definition }
            .assert_matches(&found.cells[1], metric);
        Definition { at: &|_, _| false, ..definition }.assert_matches(&found.baseline, metric);
    }
}

#[test]
fn a_sweep_of_each_position_has_an_axis_for_it() {
    let model = &Spec::tiny("mistral").model();
    let task: Vec<_> = task(&mut Random::new(2), 45).into_iter().step_by(2).collect();
    let sweep = Experiment::new(model, &task).per_prompt(true).sweep_each(SiteKind::V).unwrap();
    assert_eq!(sweep.shape, [3, 2, 6]);
    for position in 0..6 {
        Definition {
            model,
            task: &task,
            source: Source::Corrupt,
            site: SiteKind::V.at(1),
            head: Some(1),
            at: &|p, _| p == position,
        }
        .assert_matches(sweep.get(&[1, 1, position]).unwrap(), &Metric::LogitDiff);
    }
    assert_eq!((sweep.get(&[1, 2, 0]), sweep.get(&[1, 1])), (None, None));
}

#[test]
fn an_answer_that_repeats_or_extends_another_is_not_counted_again() {
    let model = Spec::tiny("llama").model();
    let figure = |example| {
        Experiment::new(&model, &[example])
            .source(Source::Zero)
            .metric(Metric::LogProb)
            .measure(&[])
            .unwrap()
    };
    let once = Example::new([1, 2, 3]).answer([4]);
    assert_eq!(figure(once.clone().answer([4]).answer([4, 5])), figure(once));
}

#[test]
fn a_patch_undoes_steering_even_where_the_two_prompts_agree() {
    let model = Spec::tiny("gpt2").model();
    let task = [Example::new([1, 2, 3]).corrupt([1, 2, 3]).answer([1]).foil([2])];
    let steer = Target::new(SiteKind::MlpOut.at(0)).steer(Random::new(0).floats(48, 1.0));
    let cells = [vec![steer.clone()], vec![steer, Target::new(SiteKind::ResidPre.at(1))]];
    let found = Experiment::new(&model, &task).measure(&cells).unwrap();
    assert_ne!(found.cells[0], found.baseline);
    assert_eq!(found.cells[1], found.baseline);
}

#[test]
fn progress_rises_to_the_number_of_runs() {
    let (model, task, seen) =
        (Spec::tiny("gpt2").model(), task(&mut Random::new(3), 45), Mutex::new(Vec::new()));
    let note = |done, total| seen.lock().unwrap().push((done, total));
    Experiment::new(&model, &task).on_progress(&note).sweep(SiteKind::Z, &At::index(1)).unwrap();
    let seen = seen.into_inner().unwrap();
    assert!(seen.is_sorted());
    assert_eq!((seen[0], seen[seen.len() - 1]), ((0, 48), (48, 48)));
}

#[test]
fn a_model_without_layers_has_a_baseline_and_no_cells() {
    let model = Spec { layers: 0, ..Spec::tiny("gpt2") }.model();
    let sweep = Experiment::new(&model, &task(&mut Random::new(4), 45))
        .sweep(SiteKind::Z, &At::All)
        .unwrap();
    assert!(sweep.measurements.baseline.mean.is_finite());
    assert_eq!((sweep.shape, sweep.measurements.cells), (vec![0, 4], vec![]));
}
