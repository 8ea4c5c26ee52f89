//! Changes in int8, and the check that decides whether a model bears them.

use proptest::{sample::select, strategy::Just};
use residuum::{
    At, Example, Experiment, Fast, Intervention, Logits, Measurements, Metric, Model, Run,
    SiteKind::*,
    Source, Target,
    experiments::{Arithmetic, Widened},
    kernels::Int8Kernel,
};

use crate::common::{
    FIRST_FAMILIES, Random, Spec, all_families, distance,
    strategies::{changes, for_any_model},
};

#[test]
fn an_empty_change_is_exact() {
    for_any_model(Just(()), |exact, _, donor, ()| {
        let model = exact.with_arithmetic(Arithmetic::Int8);
        let trace = model.trace(donor.tokens()).unwrap();
        let expected = exact.run(Run::new(donor.tokens()).logits(Logits::All)).unwrap();
        for site in model.all_sites() {
            let run = Run::resume(&trace).with(Intervention::scale(site, 1.0)).logits(Logits::All);
            assert_eq!(model.run(run).unwrap().logits(), expected.logits(), "{site}");
        }
    });
}

#[test]
fn most_changes_come_out_near_the_exact_ones_with_the_same_bits_in_a_batch_and_in_any_budget() {
    let is_near = std::cell::RefCell::new(Vec::new());
    let arithmetic = select(&[Arithmetic::Int8, Arithmetic::Int8Mlp][..]);
    for_any_model((changes(), arithmetic), |exact, trace, donor, (changes, arithmetic)| {
        let model = exact.with_arithmetic(arithmetic);
        let trace = model.trace(trace.tokens()).unwrap();
        let changes = changes.fitted_to(donor);
        let run = Run::resume(&trace).logits(Logits::All);
        let unchanged = exact.run(run.clone()).unwrap();
        let run = run.with_all(changes.iter().map(|change| change.intervention(donor)));

        // The budget comes first, while no rounded weights are kept yet.
        let rough = model.with_memory(1).run(run.clone()).unwrap();
        let together = model
            .run_all([Run::new(donor.tokens()), run.clone(), run.clone().read(Final.at(0))])
            .unwrap();
        assert_eq!(together[0].logits().as_slice(), exact.logits(donor.tokens()).unwrap());
        assert_eq!([together[1].logits(), together[2].logits()], [rough.logits(); 2]);

        let expected = exact.run(run).unwrap();
        let effect = distance(expected.logits().as_slice(), unchanged.logits().as_slice());
        let error = distance(rough.logits().as_slice(), expected.logits().as_slice());
        is_near.borrow_mut().push(error <= 0.05 * effect + 1e-4);
    });
    // Not all do, which is why `Fast` checks: a norm magnifies any error in a stream that a change
    // has brought near zero.
    let is_near = is_near.into_inner();
    assert!(is_near.iter().filter(|&&is_near| !is_near).count() * 10 < is_near.len());
}

#[test]
fn the_error_shrinks_with_the_change_and_has_the_same_bits_on_every_kernel() {
    for family in all_families().filter(|&family| family != "qwen3_moe") {
        let exact = Spec::tiny(family).model();
        let model = exact.with_arithmetic(Arithmetic::Int8);
        let trace = model.trace(&Random::new(1).tokens(20, model.dims().vocab)).unwrap();
        let errors = [0.1, 0.01, 0.001].map(|size| {
            let steer = Intervention::add(
                ResidPre.at(0),
                Random::new(2).floats(model.dims().d_model, size),
            );
            let run = Run::resume(&trace).with(steer).logits(Logits::All);
            let rough = model.run(run.clone()).unwrap();
            for kernel in Int8Kernel::available() {
                let other = model.with_int8(kernel).unwrap().run(run.clone()).unwrap();
                assert_eq!(other.logits(), rough.logits(), "{family}, {kernel}");
            }
            distance(rough.logits().as_slice(), exact.run(run).unwrap().logits().as_slice())
        });
        assert!(
            errors[2] > 0.0 && errors[1] < errors[0] / 3.0 && errors[2] < errors[1] / 3.0,
            "{family}: {errors:?}"
        );
    }
}

#[test]
fn a_mixture_of_experts_gives_exact_figures_whatever_arithmetic_is_asked_for() {
    let model = Spec::tiny("qwen3_moe").model();
    assert_eq!(model.with_arithmetic(Arithmetic::Int8).arithmetic(), Arithmetic::F32);
    let task = task(&model, 3);
    let experiment = Experiment::new(&model, &task).source(Source::Mean);
    let exact = experiment.sweep_each(Z).unwrap().measurements;
    let fast = Fast::new().on_any_cpu();
    assert_eq!(experiment.fast(&fast).sweep_each(Z).unwrap().measurements.cells, exact.cells);
    let report = fast.report();
    assert_eq!((report.arithmetic, report.widened), (Arithmetic::F32, Some(Widened::Experts)));
}

fn task(model: &Model, count: usize) -> Vec<Example> {
    let mut random = Random::new(3);
    let mut prompt = || random.tokens(6, model.dims().vocab);
    (0..count).map(|_| Example::new(prompt()).corrupt(prompt()).answer([1]).foil([2])).collect()
}

/// The largest error of any cell, as a share of the largest effect.
fn relative_error(rough: &Measurements, exact: &Measurements) -> f64 {
    assert_eq!(rough.baseline, exact.baseline);
    let [rough, exact] = [rough, exact].map(|figures| figures.effects().collect::<Vec<_>>());
    distance(&rough, &exact) / distance(&exact, &vec![0.0; exact.len()])
}

#[test]
fn no_cell_is_off_by_more_than_a_fiftieth_of_the_largest_effect() {
    let mut in_int8 = 0;
    for family in all_families().filter(|&family| family != "qwen3_moe") {
        let model = Spec::tiny(family).model();
        let task = task(&model, 3);
        for source in [Source::Corrupt, Source::Zero, Source::Mean, Source::Clean] {
            for (metric, kind) in [
                (Metric::LogitDiff, Z),
                (Metric::Kl, Z),
                (Metric::LogProb, Q),
                (Metric::Loss(At::All), V),
            ] {
                let experiment =
                    Experiment::new(&model, &task).source(source).metric(metric.clone());
                let fast = Fast::new().on_any_cpu();
                let exact = experiment.sweep_each(kind).unwrap().measurements;
                let rough = experiment.fast(&fast).sweep_each(kind).unwrap().measurements;
                let report = fast.report();
                assert!(
                    relative_error(&rough, &exact) <= 0.02,
                    "{family} {source:?} {metric:?}: {report:?}"
                );
                assert_eq!(rough == exact, report.arithmetic == Arithmetic::F32);
                in_int8 +=
                    usize::from(report.arithmetic == Arithmetic::Int8 && report.checked >= 5);
            }
        }
    }
    assert!(in_int8 > FIRST_FAMILIES.len() * 8, "only {in_int8} sweeps passed their check");
}

#[test]
fn a_model_that_does_not_bear_int8_gets_a_wider_arithmetic_and_says_so() {
    // One huge weight in each column of queries and keys leaves the others a step or two of int8.
    let spec = Spec::tiny("gpt2");
    let mut checkpoint = spec.checkpoint();
    let names: Vec<String> = checkpoint.tensors.keys().cloned().collect();
    for name in &names {
        if name.ends_with("attn.c_attn.weight") {
            checkpoint.edit(name, |weights| weights[..3 * spec.d_model].fill(40.0));
        } else if name.contains("ln_1.") {
            checkpoint.edit(name, |gains_or_biases| gains_or_biases[0] = 0.0);
        }
    }
    let model = checkpoint.load().unwrap();
    let task = task(&model, 3);
    let exact = Experiment::new(&model, &task).sweep_each(Z).unwrap().measurements;
    let unchecked =
        Experiment::new(&model.with_arithmetic(Arithmetic::Int8), &task).sweep_each(Z).unwrap();
    assert!(relative_error(&unchecked.measurements, &exact) > 0.05);

    let fast = Fast::new().on_any_cpu();
    let checked = Experiment::new(&model, &task).fast(&fast).sweep_each(Z).unwrap();
    assert!(relative_error(&checked.measurements, &exact) <= 0.02);
    assert_eq!(
        (fast.report().arithmetic, fast.report().widened),
        (Arithmetic::Int8Mlp, Some(Widened::TooInexact))
    );
}

#[test]
fn a_model_without_mlps_goes_from_int8_straight_to_f32() {
    let model = Spec::tiny("toy").model();
    let exact = Experiment::new(&model, &task(&model, 3)).sweep_each(Z).unwrap().measurements;
    let figures = [&exact.cells[..], &exact.cells].concat();
    let fast = Fast::new().on_any_cpu();
    let wrong_in_int8 = |model: &Model, cells: &[usize]| {
        let mut measurements = exact.clone();
        measurements.cells = cells.iter().map(|&cell| figures[cell].clone()).collect();
        if model.arithmetic() == Arithmetic::Int8 {
            measurements.cells.iter_mut().for_each(|cell| cell.mean += 1.0);
        }
        Ok(measurements)
    };
    fast.measure(&model, figures.len(), wrong_in_int8).unwrap();
    let report = fast.report();
    assert_eq!((report.arithmetic, report.widened), (Arithmetic::F32, Some(Widened::TooInexact)));
}

#[test]
fn few_cells_are_checked_on_a_sample_of_the_prompts_or_else_measured_exactly() {
    let model = Spec::tiny("llama").model();
    let cells = [vec![Target::new(Z.at(0))], vec![Target::new(MlpOut.at(1))]];
    for (prompts, checked) in [(4, 0), (64, 2)] {
        let task = task(&model, prompts);
        let experiment = Experiment::new(&model, &task).metric(Metric::Kl);
        let fast = Fast::new().on_any_cpu();
        let rough = experiment.clone().fast(&fast).measure(&cells).unwrap();
        assert!(relative_error(&rough, &experiment.measure(&cells).unwrap()) <= 0.02);
        assert_eq!(fast.report().checked, checked);
        assert_eq!(fast.report().arithmetic == Arithmetic::F32, checked == 0);
        assert!(rough.cells[0].per_prompt.is_empty());
    }
}

#[test]
fn checked_figures_have_the_same_bits_in_any_budget_and_with_any_threads() {
    let model = Spec::tiny("qwen3").model();
    let task = task(&model, 5);
    let sweep = |model: &Model| {
        Experiment::new(model, &task).fast(&Fast::new().on_any_cpu()).sweep_each(Z).unwrap()
    };
    let expected = sweep(&model.with_memory(1));
    for threads in [1, 5] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        assert_eq!(pool.install(|| sweep(&model)), expected);
    }
}

#[test]
fn a_change_that_reaches_only_a_few_prompts_is_not_passed_on_a_sample_of_the_others() {
    let model = Spec::tiny("gpt_neox").model();
    let mut task = task(&model, 64);
    for example in &mut task[3..] {
        example.corrupt = Some(example.clean.clone());
    }
    let cells = [vec![Target::new(Z.at(0)).head(1)]];
    let experiment = Experiment::new(&model, &task);
    let fast = Fast::new().on_any_cpu();
    assert_eq!(
        experiment.clone().fast(&fast).measure(&cells).unwrap(),
        experiment.measure(&cells).unwrap()
    );
    assert_eq!(fast.report().widened, Some(Widened::TooLittleWork));
}

#[test]
fn rounded_weights_in_pages_of_their_own_give_the_bits_of_their_halves_on_the_heap() {
    use residuum::kernels::{Dtype, Kernels, Layout, Matrix, Weights};

    const WIDTH: usize = 2048;
    let mut random = Random::new(0);
    // An odd length makes each row differ from the last.
    let stored: Vec<u8> = random.floats(4099, 1.0).into_iter().flat_map(f32::to_le_bytes).collect();
    let stored = stored.repeat(WIDTH * WIDTH / 4099 + 1);
    let (input, zeros) = (random.floats(WIDTH, 1.0), [0.0; WIDTH]);
    let product = |outputs: std::ops::Range<usize>| {
        let bytes = &stored[4 * WIDTH * outputs.start..4 * WIDTH * outputs.end];
        let weights = Weights::new(bytes, Dtype::F32, Layout::OutIn, WIDTH, outputs.len()).unwrap();
        let (kernels, mut out) = (Kernels::default(), Matrix::default());
        let rounded = kernels.round_weights(weights);
        kernels.matmul_change(&input, &zeros, &zeros[outputs], &rounded, &mut out).unwrap();
        out.to_vec()
    };
    let whole = product(0..WIDTH);
    assert!(whole.iter().any(|&value| value != 0.0));
    assert_eq!(whole, [product(0..WIDTH / 2), product(WIDTH / 2..WIDTH)].concat());
}
