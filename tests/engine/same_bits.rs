//! Results do not depend on the back end, the threads, the batch or the prompt's length.

use residuum::{
    At, Example, Experiment, Logits, Metric, Model, Run, Sampling, SiteKind, Source, kernels::Isa,
};

use crate::{
    common::{FAMILIES, Random, Spec, back_ends},
    experiments::task,
};

/// A model of each family, with every activation function and way of storing weights among them.
fn models() -> impl Iterator<Item = (&'static str, Model)> {
    let activations = ["gelu_new", "gelu", "silu", "tanh", "relu", "silu"];
    FAMILIES.into_iter().zip(activations).enumerate().map(|(number, (family, activation))| {
        let dtype = ["F32", "F16", "BF16"][number % 3];
        (family, Spec { activation, dtype, layers: 2, d_mlp: 301, ..Spec::tiny(family) }.model())
    })
}

const METRICS: [(Metric, Source); 4] = [
    (Metric::LogitDiff, Source::Corrupt),
    (Metric::LogProb, Source::Mean),
    (Metric::Kl, Source::Clean),
    (Metric::Loss(At::All), Source::CorruptMean),
];

/// The bits of logits, of a sweep's means and a gradient under each of `metrics`, and of sampled tokens.
fn results(model: &Model, metrics: &[(Metric, Source)]) -> Vec<u64> {
    let mut random = Random::new(9);
    let (tokens, task) = (random.tokens(70, 45), task(&mut random, 45));
    let logits = model.run(Run::new(&tokens).logits(Logits::All)).unwrap();
    let mut bits: Vec<u64> =
        logits.logits().as_slice().iter().map(|logit| logit.to_bits().into()).collect();
    for (metric, source) in metrics.iter().cloned() {
        let gradients = model.gradients(&task[0], &metric, &[], &[SiteKind::Embed.at(0)]).unwrap();
        bits.extend(gradients.tables[0].as_slice().iter().map(|x| u64::from(x.to_bits())));
        let experiment = Experiment::new(model, &task).metric(metric).source(source);
        let sweep = experiment.sweep(SiteKind::V, &At::index(-2)).unwrap();
        bits.extend(sweep.measurements.cells.iter().map(|cell| cell.mean.to_bits()));
    }
    bits.extend(
        model
            .generate(&tokens[..3], 20, &[], Sampling::random(2.0, 1))
            .unwrap()
            .map(|token| u64::from(token.unwrap())),
    );
    bits
}

#[test]
fn any_number_of_threads_gives_the_same_bits() {
    for (family, model) in models() {
        let [one, three, many] = [1, 3, 64].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| results(&model, &METRICS))
        });
        assert!(one == three && one == many, "{family}");
    }
}

/// The digest of every kind of result. If it changes, shares from before the change must not merge
/// with later ones: raise `ARITHMETIC` in `src/analysis/shards`, or change the hash of the one
/// source that is affected, as that of the mean is.
const RELEASED_DIGEST: &str = "dd04df00283c536c";

/// CI runs this on x86-64, on the same without AVX, and on aarch64, and reads what it prints.
#[test]
fn every_back_end_gives_one_digest() {
    let mut digest = Vec::new();
    // One metric for each family, in turn: emulators run this test.
    for ((family, model), metric) in models().zip(METRICS.chunks(1).cycle()) {
        let by_back_end: Vec<_> = back_ends(&model).map(|model| results(&model, metric)).collect();
        assert!(by_back_end.iter().all(|bits| *bits == by_back_end[0]), "{family}");
        digest.extend(&by_back_end[0]);
    }
    // FNV-1a: the standard library's hash may differ between the compilers that CI uses.
    let digest = digest
        .iter()
        .flat_map(|bits: &u64| bits.to_le_bytes())
        .fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        });
    println!("\ndigest of results: {digest:016x}");
    Isa::available().iter().for_each(|isa| println!("back end that ran: {isa}"));
    assert_eq!(format!("{digest:016x}"), RELEASED_DIGEST);
}

#[test]
fn a_prefix_has_the_bits_that_it_has_in_the_whole_prompt_past_every_block_size() {
    for family in ["gpt2", "mistral", "qwen3"] {
        for model in back_ends(&Spec { layers: 2, window: 40, ..Spec::tiny(family) }.model()) {
            let tokens = Random::new(3).tokens(290, 45);
            let whole = model.run(Run::new(&tokens).logits(Logits::All)).unwrap();
            for len in
                (1..=14).chain([15, 16, 17, 24, 25, 32, 33, 41, 49, 64, 65, 97, 129, 256, 257])
            {
                assert_eq!(
                    whole.logits().get(len - 1).unwrap(),
                    model.logits(&tokens[..len]).unwrap(),
                    "{family} at {len}"
                );
            }
        }
    }
}

#[test]
fn a_prompts_figures_are_the_same_alone_and_among_many_chunks_and_batches() {
    // So wide an MLP and so large a vocabulary that few prompts fit in a batch or a chunk.
    let model =
        Spec { layers: 1, d_model: 8, d_mlp: 40_000, vocab: 300_000, ..Spec::tiny("qwen2") }
            .model();
    let mut random = Random::new(4);
    let task: Vec<Example> = (0..8).flat_map(|_| task(&mut random, 45)).collect();
    let sweep = |task| {
        Experiment::new(&model, task)
            .per_prompt(true)
            .sweep(SiteKind::Z, &At::All)
            .unwrap()
            .measurements
    };
    let together = sweep(&task);
    for index in [0, 13, 31] {
        let alone = sweep(&task[index..=index]);
        assert!(together.cells.iter().zip(alone.cells).all(|(a, b)| a.per_prompt[index] == b.mean));
    }
    assert!(
        together.cells.iter().all(|cell| cell.mean == cell.per_prompt.iter().sum::<f64>() / 32.0)
    );
}
