//! Changes in int8, rows that are left to the gradient, and the search that decides how far to go.

use proptest::{sample::select, strategy::Just};
use residuum::{
    Example, Experiment, Fast, Intervention, Logits, Measurements, Metric, Model, Run, SiteKind,
    SiteKind::*,
    Source, Target,
    experiments::{Arithmetic, Columns, GridLayout, Widened},
    kernels::Int8Kernel,
};

use crate::common::{
    Random, Spec, all_families, distance,
    strategies::{changes, for_any_model, for_each_family, seed},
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
    for_any_model(changes(), |exact, trace, donor, changes| {
        let model = exact.with_arithmetic(Arithmetic::Int8);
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
    for family in approximable_families() {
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
    let exact = each_position(&experiment, Z);
    let fast = Fast::new().on_any_cpu();
    assert_eq!(each_position(&experiment.fast(&fast), Z).cells, exact.cells);
    let report = fast.report();
    assert_eq!((report.arithmetic, report.widened), (Arithmetic::F32, Some(Widened::Experts)));
}

/// Mixtures of experts always stay exact.
fn approximable_families() -> impl Iterator<Item = &'static str> {
    all_families().filter(|family| Spec::tiny(family).model().runs_in_int8())
}

fn task(model: &Model, count: usize) -> Vec<Example> {
    random_task(model, count, 6, &mut Random::new(3))
}

fn random_task(model: &Model, count: usize, len: usize, random: &mut Random) -> Vec<Example> {
    let mut prompt = || random.tokens(len, model.dims().vocab);
    (0..count).map(|_| Example::new(prompt()).corrupt(prompt()).answer([1]).foil([0])).collect()
}

fn cells(experiment: &Experiment, kind: SiteKind, at: Columns) -> Vec<Vec<Target>> {
    experiment.grid(&GridLayout::sites(kind).at(at)).unwrap().cells
}

fn each_position(experiment: &Experiment, kind: SiteKind) -> Measurements {
    experiment.measure(&cells(experiment, kind, Columns::Each)).unwrap()
}

/// The largest error of any cell, as a share of the largest effect.
fn relative_error(rough: &Measurements, exact: &Measurements) -> f64 {
    assert_eq!(rough.baseline, exact.baseline);
    let [rough, exact] = [rough, exact].map(|figures| figures.effects().collect::<Vec<_>>());
    distance(&rough, &exact) / distance(&exact, &vec![0.0; exact.len()]).max(f64::MIN_POSITIVE)
}

const KINDS: [SiteKind; 6] = [Z, Q, K, V, ResidPre, AttnOut];
const SOURCES: [Source; 4] = [Source::Corrupt, Source::Zero, Source::Mean, Source::Clean];

/// Checks a fact on sweeps of each position in random models, under metrics that have a slope.
/// The second experiment is the same as the first, in the least memory.
fn for_any_sweep(fact: impl Fn([Experiment; 2], &[Vec<Target>])) {
    let metrics = vec![Metric::LogitDiff, Metric::LogProb, Metric::Prob];
    let sweeps = (select(&KINDS[..]), select(&SOURCES[..]), select(metrics), seed());
    for_each_family(4, sweeps, |model, (kind, source, metric, seed)| {
        if model.dims().layers > 0 && model.runs_in_int8() {
            let task = random_task(model, 3, 5, &mut Random::new(seed));
            let cramped = model.with_memory(1);
            let experiments = [model, &cramped]
                .map(|model| Experiment::new(model, &task).source(source).metric(metric.clone()));
            let cells = cells(&experiments[0], kind, Columns::Each);
            fact(experiments, &cells);
        }
    });
}

#[test]
fn a_threshold_of_zero_gives_the_exact_bits() {
    for_any_sweep(|[experiment, _], cells| {
        let exact = experiment.measure(cells).unwrap();
        let at = |threshold| {
            experiment.clone().fast(&Fast::new().at_threshold(threshold)).measure(cells).unwrap()
        };
        assert_eq!(at(0.0).cells, exact.cells);
        // The least threshold takes every row through the gates. It skips only where a softmax is so
        // saturated that its gradient rounds to zero.
        let [least, exact] = [at(1e-40), exact].map(|all| Vec::from_iter(all.effects()));
        assert!(distance(&least, &exact) < 1e-5);
    });
}

#[cfg(feature = "analysis")]
#[test]
fn an_infinite_threshold_gives_the_estimate() {
    for_any_sweep(|[experiment, _], cells| {
        let estimate = residuum::analysis::estimate(&experiment, cells, 1).unwrap();
        let fast = Fast::new().at_threshold(f64::INFINITY);
        let skipped = experiment.clone().fast(&fast).measure(cells).unwrap();
        let [skipped, estimate] = [skipped, estimate].map(|all| Vec::from_iter(all.effects()));
        let largest = distance(&estimate, &vec![0.0; estimate.len()]);
        assert!(distance(&skipped, &estimate) <= 1e-4 * largest + 1e-6);
    });
}

#[test]
fn what_is_skipped_does_not_depend_on_the_threads_the_batch_or_the_budget() {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(5).build().unwrap();
    let approximated = std::cell::Cell::new(0);
    for_any_sweep(|[experiment, cramped], cells| {
        let largest =
            experiment.measure(cells).unwrap().effects().map(f64::abs).fold(0.0, f64::max);
        let fast = Fast::new().at_threshold(0.01 * largest);
        let experiment = experiment.clone().fast(&fast);
        let expected = experiment.measure(cells).unwrap().cells;
        approximated.set(approximated.get() + fast.report().approximated);
        assert_eq!(pool.install(|| experiment.measure(cells)).unwrap().cells, expected);
        assert_eq!(experiment.measure(&cells[1..2]).unwrap().cells, expected[1..2]);
        assert_eq!(cramped.fast(&fast).measure(cells).unwrap().cells, expected);
    });
    assert!(approximated.get() > 100, "only {approximated:?} cells skipped anything");
}

/// `FAST_SWEEPS` sets how many random sweeps of tiny models there are.
#[test]
fn no_cell_is_off_by_more_than_a_fiftieth_of_the_largest_effect() {
    let count = std::env::var("FAST_SWEEPS").map_or(150, |count| count.parse().unwrap());
    let families: Vec<_> = approximable_families().collect();
    let mut errors = Vec::new();
    for seed in 0..count {
        let mut random = Random::new(seed);
        let family = random.pick(&families);
        let spec = Spec { layers: 3 + random.below(4), ..Spec::tiny(family) };
        let model = spec.model();
        let (prompts, len) = (random.pick(&[2, 4, 8, 30]), 6 + random.below(10));
        let task = random_task(&model, prompts, len, &mut random);
        errors.extend(crate::common::fast::error_of_random_sweep(&model, &task, &mut random));
    }
    crate::common::fast::assert_few_misses(count as usize, errors);
}

#[test]
fn the_divergence_of_an_ablation_stays_exact() {
    let model = Spec::tiny("gpt2").model();
    let task = task(&model, 8);
    for source in [Source::Zero, Source::Mean] {
        let experiment = Experiment::new(&model, &task).source(source).metric(Metric::Kl);
        let fast = Fast::new().on_any_cpu();
        let rough = each_position(&experiment.clone().fast(&fast), Z);
        assert_eq!(rough.cells, each_position(&experiment, Z).cells);
        assert_eq!(fast.report().work(), 1.0);
    }
}

#[test]
fn a_probability_whose_square_underflows_is_still_within_a_fiftieth() {
    let model = Spec::tiny("gpt2").model();
    for len in [8, 12, 16, 20] {
        let mut random = Random::new(len as u64);
        let answer = random.tokens(len, model.dims().vocab);
        let mut task = random_task(&model, 2, 8, &mut random);
        task.iter_mut().for_each(|example| example.answers = vec![answer.clone()]);
        let experiment = Experiment::new(&model, &task).metric(Metric::Prob);
        let fast = Fast::new().on_any_cpu();
        let rough = each_position(&experiment.clone().fast(&fast), Z);
        let exact = each_position(&experiment, Z);
        assert!(relative_error(&rough, &exact) <= 0.02, "at {:e}", exact.baseline.mean);
        assert!(fast.report().approximated > 0 || rough.cells == exact.cells);
    }
}

#[test]
fn a_model_that_does_not_bear_int8_is_still_within_a_fiftieth() {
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
    let task = task(&model, 30);
    let exact = each_position(&Experiment::new(&model, &task), Z);
    let rounding = model.with_arithmetic(Arithmetic::Int8);
    assert!(relative_error(&each_position(&Experiment::new(&rounding, &task), Z), &exact) > 0.04);

    let fast = Fast::new().on_any_cpu();
    let checked = each_position(&Experiment::new(&model, &task).fast(&fast), Z);
    assert!(relative_error(&checked, &exact) <= 0.02, "{:?}", fast.report());
}

#[test]
fn few_cells_are_checked_on_a_sample_of_the_prompts_or_else_measured_exactly() {
    let model = Spec::tiny("llama").model();
    let cells = [vec![Target::new(Z.at(0))], vec![Target::new(MlpOut.at(1))]];
    for (prompts, is_checked) in [(4, false), (256, true)] {
        let task = task(&model, prompts);
        let experiment = Experiment::new(&model, &task).metric(Metric::Kl);
        let fast = Fast::new().on_any_cpu();
        let rough = experiment.clone().fast(&fast).measure(&cells).unwrap();
        assert!(relative_error(&rough, &experiment.measure(&cells).unwrap()) <= 0.02);
        // The sample is work beyond that of running each cell once.
        assert_eq!(fast.report().work() > 1.0, is_checked);
        assert_eq!(fast.report().widened == Some(Widened::TooLittleWork), !is_checked);
        assert!(rough.cells[0].per_prompt.is_empty());
    }
}

#[test]
fn checked_figures_have_the_same_bits_in_any_budget_and_with_any_threads() {
    let model = Spec::tiny("qwen3").model();
    let task = task(&model, 12);
    let neuron = |index: usize| vec![Target::new(MlpPost.at(index % 3)).neuron(index / 3)];
    // As in a trained model, one cell matters far more than most.
    let neurons: Vec<_> = (0..210).map(neuron).chain([vec![Target::new(ResidPre.at(1))]]).collect();
    let sweep = |model: &Model| {
        let fast = Fast::new().on_any_cpu();
        let figures = Experiment::new(model, &task).fast(&fast).measure(&neurons).unwrap().cells;
        assert!(fast.report().approximated > 0);
        (figures, fast.report())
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
