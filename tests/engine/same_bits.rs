//! Results do not depend on the back end, the threads, the batch or the prompt's length.

use residuum::{
    At, Example, Experiment, Logits, Metric, Model, Run, Sampling, SiteKind, Source, kernels::Isa,
};

use crate::{
    common::{EVERY_FAMILY, FIRST_FAMILIES, Random, Spec, back_ends},
    experiments::task,
};

/// A model of each family. The first release's come first, with every activation function and way
/// of storing weights among them.
fn models() -> impl Iterator<Item = (&'static str, Model)> {
    let activations = ["gelu_new", "gelu", "silu", "tanh", "relu", "silu"];
    let dtypes = ["F32", "F16", "BF16"].into_iter().cycle();
    let first = FIRST_FAMILIES.into_iter().zip(activations).zip(dtypes).map(
        |((family, activation), dtype)| {
            (
                family,
                Spec { activation, dtype, layers: 2, d_mlp: 301, ..Spec::tiny(family) }.model(),
            )
        },
    );
    let later = EVERY_FAMILY.iter().filter(|family| !FIRST_FAMILIES.contains(&family.name));
    first.chain(later.map(|family| (family.name, family.tiny().model())))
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
    let (len, vocab) = (model.dims().context.min(70), model.dims().vocab.min(45));
    let (tokens, task) = (random.tokens(len, vocab), task(&mut random, vocab));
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

/// The digest of every kind of result, in the first release's families together. If it changes,
/// shares from before the change must not merge with later ones: raise `ARITHMETIC` in
/// `src/analysis/shards`, or change the hash of the one source that is affected, as that of the
/// mean is.
const RELEASED_DIGEST: &str = "dd04df00283c536c";

/// The same for each later family, so that a new one leaves the others' digests as they are.
const LATER_DIGESTS: &[(&str, &str)] = &[
    ("gemma2", "446df73dda9b5596"),
    ("olmo2", "f5f3f0f357b9f673"),
    ("qwen3_moe", "958f8d213aee1d24"),
    ("gptj", "07bf999bb14dc1f6"),
    ("toy", "1fc563a349fa5857"),
    ("gemma", "a4fa70eb64709d22"),
    ("gemma3", "c28bca4609360e8c"),
    ("gemma3_text", "2a6adec17f3e0d54"),
    ("gpt_neo", "2263f05d95f81758"),
    ("mixtral", "ba9e670dd3c6e2fd"),
    ("olmoe", "992d695bd3920529"),
    ("opt", "c3b36f0b6314b7b8"),
    ("phi", "1a2b14d51f87d73d"),
    ("phi3", "adb87b8ca1c7083c"),
    ("toy_with_mlps", "7135a42e863746f1"),
    ("olmo3", "316a7644e4e07fa7"),
    ("smollm3", "0c7ff2586685c7bf"),
    ("gpt_oss", "9e34e9222d80bd95"),
    ("gemma4_text", "9e0839d157f623d3"),
    ("gemma4", "e4fbbd2251deb46e"),
    ("gemma4_with_experts", "964a28bd9208db85"),
    ("qwen3_5_text", "372eedf2ce1355b9"),
    ("qwen3_5", "8899f50fdecbd097"),
    ("qwen3_5_moe_text", "0b64f3206a6f7214"),
];

/// FNV-1a, because the standard library's hash may differ between the compilers that CI uses.
fn digest(bits: &[u64]) -> String {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    let hash = bits.iter().flat_map(|bits| bits.to_le_bytes()).fold(0xcbf2_9ce4_8422_2325, step);
    format!("{hash:016x}")
}

/// CI runs this on x86-64, on the same without AVX, and on aarch64, and reads what it prints.
#[test]
fn every_back_end_gives_one_digest() {
    let (mut released, mut later) = (Vec::new(), Vec::new());
    // One metric for each family, in turn: emulators run this test.
    for ((family, model), metric) in models().zip(METRICS.chunks(1).cycle()) {
        let by_back_end: Vec<_> = back_ends(&model).map(|model| results(&model, metric)).collect();
        assert!(by_back_end.iter().all(|bits| *bits == by_back_end[0]), "{family}");
        if FIRST_FAMILIES.contains(&family) {
            released.extend(&by_back_end[0]);
        } else {
            later.push((family, digest(&by_back_end[0])));
        }
    }
    println!();
    Isa::available().iter().for_each(|isa| println!("back end that ran: {isa}"));
    assert_eq!(digest(&released), RELEASED_DIGEST);
    let later: Vec<_> = later.iter().map(|(family, digest)| (*family, &**digest)).collect();
    assert_eq!(later, LATER_DIGESTS);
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
