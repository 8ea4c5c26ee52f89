//! Finding, judging and storing circuits.

use residuum::{
    At, Experiment, Metric, SiteKind, Source, Target,
    analysis::circuit::{Circuit, Goal, Judging, Level, Search, discover},
};

use crate::{
    assert_near,
    common::{Checkpoint, Spec, assert_mentions, refusal},
    models, task,
};

const KEPT: [(usize, usize); 3] = [(0, 1), (2, 0), (2, 3)];

#[test]
fn a_circuit_of_heads_is_judged_by_patching_every_other_head() {
    for model in models() {
        let task = task(&model, 4);
        let experiment = Experiment::new(&model, &task).per_prompt(true);
        let keeping = |kept: &dyn Fn(&(usize, usize)) -> bool| {
            let others = (0..12).map(|index| (index / 4, index % 4)).filter(|head| !kept(head));
            let cell = others.map(|(layer, head)| Target::new(SiteKind::Z.at(layer)).head(head));
            experiment.measure(&[cell.collect()]).unwrap().cells.remove(0)
        };
        let (own, whole) = (keeping(&|head| KEPT.contains(head)), keeping(&|_| true));
        let circuit = Circuit::of_heads(&model, KEPT.map(|head| (head, At::All))).unwrap();
        let found = circuit.judge(&experiment, &Judging::default()).unwrap();
        let spread = own.per_prompt.iter().map(|x| (x - own.mean).powi(2)).sum::<f64>() / 3.0;
        let figures = [
            (found.faithfulness.faithfulness.mean, own.mean / whole.mean),
            (found.faithfulness.metric.error, (spread / 4.0).sqrt()),
            (
                found.necessity[1].mean,
                own.mean - keeping(&|head| [KEPT[0], KEPT[2]].contains(head)).mean,
            ),
            (
                found.completeness[0].mean,
                keeping(&|head| !KEPT.contains(head)).mean - keeping(&|_| false).mean,
            ),
            (found.curve[0].faithfulness.mean, keeping(&|head| *head == KEPT[0]).mean / whole.mean),
        ];
        assert_near(&figures.map(|pair| pair.0), &figures.map(|pair| pair.1), 1e-9);
    }
}

#[test]
fn every_search_finds_the_only_heads_that_write_anything() {
    let mut checkpoint = Checkpoint::tiny("gpt2-relu");
    for (layer, head) in [(0, 2), (1, 1)] {
        let name = checkpoint
            .tensors
            .keys()
            .find(|name| name.ends_with(&format!("{layer}.attn.c_proj.weight")));
        checkpoint.edit(&name.unwrap().clone(), |weights| {
            weights
                .chunks_mut(12 * 48)
                .enumerate()
                .filter(|own| own.0 != head)
                .for_each(|own| own.1.fill(0.0));
        });
    }
    let model = checkpoint.load().unwrap();
    let task = task(&model, 8);
    let experiment = Experiment::new(&model, &task).metric(Metric::Kl);
    for level in [Level::Heads, Level::Edges] {
        let size = Goal::Size(if level == Level::Heads { 2 } else { 23 });
        for goal in [size, Goal::Faithfulness(0.999), Goal::Threshold(1e-7)] {
            let found = discover(&experiment, &Search::new(level, goal)).unwrap();
            let mut heads = found.circuit.heads();
            heads.sort_unstable();
            assert_eq!(heads, [(0, 2), (1, 1)], "{level:?} {goal:?}");
            assert!(found.whole.recovered.mean > 0.99, "{level:?} {goal:?} {:?}", found.whole);
            assert_eq!((found.held_out.len(), found.unseen.unwrap().prompts), (2, 2));
        }
    }
}

#[test]
fn the_search_does_not_see_the_prompts_that_are_held_out() {
    let (model, search) = (Spec::tiny("qwen3").model(), Search::new(Level::Heads, Goal::Size(4)));
    let mut task = task(&model, 8);
    let first = discover(&Experiment::new(&model, &task), &search).unwrap();
    first.held_out.iter().for_each(|&index| task[index].clean[2] = 44);
    let second = discover(&Experiment::new(&model, &task), &search).unwrap();
    assert!(first.circuit.members().eq(second.circuit.members()));
    assert_ne!(first.unseen, second.unseen);
}

#[test]
fn a_circuit_runs_the_same_after_a_trip_through_either_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("circuit.json");
    for model in models() {
        let task = task(&model, 4);
        let experiment = Experiment::new(&model, &task);
        let metric = |circuit: &Circuit| circuit.measure(&experiment).unwrap().cells[0].mean;
        for (level, size) in [(Level::Heads, 5), (Level::Edges, 40)] {
            let circuit =
                discover(&experiment, &Search::new(level, Goal::Size(size))).unwrap().circuit;
            assert!((size / 2..=size).contains(&circuit.members().len()));
            circuit.save(&path).unwrap();
            assert!(Circuit::load(&model, &path).unwrap().members().eq(circuit.members()));
            circuit.save_eap(&path).unwrap();
            assert_near(
                &[metric(&Circuit::load(&model, &path).unwrap())],
                &[metric(&circuit)],
                1e-5,
            );
        }
    }
}

#[test]
fn a_circuit_file_of_version_1_opens_and_a_wrong_one_is_refused_by_cause() {
    let (model, folder) = (Spec::tiny("gpt2").model(), tempfile::tempdir().unwrap());
    let load = |rest: &str| {
        let path = folder.path().join("circuit.json");
        std::fs::write(&path, format!("\u{feff}{{\"format\": \"residuum-circuit\",\r\n{rest}}}"))
            .unwrap();
        Circuit::load(&model, path)
    };
    let circuit =
        load(r#""version": 1, "heads": ["0.1", {"name": "2.3", "score": -0.5, "at": "last"}]"#);
    assert!(circuit.unwrap().members().eq([("0.1".into(), 0.0), ("2.3".into(), -0.5)]));
    for (rest, cause) in [
        (r#""version": 2, "heads": []"#, "version 2"),
        (r#""version": 1, "heads": [1.10]"#, "in quotes"),
        (r#""version": 1, "heads": ["1.1", "1.1"]"#, "twice"),
        (r#""version": 1, "edges": ["m1->m0"]"#, "m1->m0"),
        (r#""version": 1, "shape": [12, 12, 12], "heads": []"#, "[12, 12, 12]"),
    ] {
        assert_mentions(&refusal(load(rest)), &["circuit.json", cause]);
    }
    let (task, edges) = (task(&model, 1), Circuit::whole(&model, Level::Edges).unwrap());
    assert_mentions(
        &refusal(edges.measure(&Experiment::new(&model, &task).source(Source::Zero))),
        &["corrupt"],
    );
}
