//! Models, prompts and interventions as proptest's strategies, and the loops that run a property on
//! them.
//!
//! ```ignore
//! for_any_model((changes(), pick()), |model, trace, donor, (changes, site)| {
//!     let changes = changes.fitted_to(donor);
//!     let site = site.of(&model.all_sites());
//!     // Assert what must hold.
//! });
//! ```
//!
//! A site, a head or a position depends on the model and the prompt. If it were generated from them,
//! it would be drawn anew whenever they shrank, and the failure would be lost. So it is generated on
//! its own, as a [`Pick`], and is fitted to them afterwards.
//!
//! The cases are the same in every run. `PROPTEST_CASES` sets how many each family has, and
//! `PROPTEST_RNG_SEED` draws other ones.

use std::ops::RangeInclusive;

use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed, TestError, TestRunner},
};
use residuum::{Model, Site, Trace, kernels::Isa};

use super::{
    changes::{Action, Change},
    families::{EVERY_FAMILY, Family, Recipe, Weights},
    random::Random,
    spec::Spec,
};

/// Checks a fact on some models of each family, each with a value of `more`.
///
/// A failure is shrunk, `more` first and then the model, and is reported with its smallest case.
#[track_caller]
pub fn for_each_family<S: Strategy>(cases: u32, more: S, fact: impl Fn(&Model, S::Value)) {
    for family in EVERY_FAMILY {
        let outcome = runner(family, cases).run(&(&more, models(family)), |(more, recipe)| {
            fact(&recipe.model(), more);
            Ok(())
        });
        match outcome {
            Ok(()) => {}
            Err(TestError::Fail(why, (more, recipe))) => {
                panic!("the smallest case that fails is\n{recipe:?}\n{more:?}\n{why}")
            }
            Err(TestError::Abort(why)) => panic!("{}: {why}", family.name),
        }
    }
}

/// Checks a fact on twelve models of each family, each on every back end. The fact is given the
/// traces of two [`prompts`], and a value of `more`.
#[track_caller]
pub fn for_any_model<S>(more: S, fact: impl Fn(&Model, &Trace, &Trace, S::Value))
where
    S: Strategy<Value: Clone>,
{
    for_each_family(12, (more, prompts()), |model, (more, prompts)| {
        for isa in Isa::available() {
            let model = model.with_isa(isa).unwrap();
            let [trace, other] = prompts.traced_by(&model);
            fact(&model, &trace, &other, more.clone());
        }
    });
}

/// Each family has a seed from its name, so that a new one leaves the others' cases as they were.
fn runner(family: &Family, cases: u32) -> TestRunner {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let mix = |seed: u64, byte: u8| seed.wrapping_mul(257).wrapping_add(byte.into());
    let seed = family.name.bytes().fold(setting("PROPTEST_RNG_SEED").unwrap_or(0), mix);
    TestRunner::new(Config {
        cases: setting("PROPTEST_CASES").map_or(cases, |cases| cases as u32),
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        // The default is four steps for each case, which is too few for a prompt.
        max_shrink_iters: 2000,
        ..Config::default()
    })
}

/// Small models of a family. They shrink to fewer layers and heads, narrower ones, and `f32`.
pub fn models(family: &Family) -> BoxedStrategy<Recipe> {
    if let Weights::Stored(folder) = family.weights {
        return Just(Recipe::Stored(folder)).boxed();
    }
    let layers = select(&[0, 1, 2, 2, 3, 3][..]);
    // Rotary turns pairs, and some families turn only half of a head.
    let d_head = (1..=9_usize).prop_map(|quarter| 4 * quarter);
    // A product sums its inputs in blocks of 256, so some MLPs are about that wide.
    let d_mlp = prop_oneof![3 => 5..=70_usize, 1 => 250..=270_usize];
    let sizes = (layers, 1..=3_usize, 1..=3_usize, d_head, 7..=50_usize, d_mlp, 11..=50_usize);
    let activation = select(&["relu", "gelu", "gelu_new", "silu", "tanh"][..]);
    let dtype = select(&["F32", "F16", "BF16"][..]);
    let options = (activation, dtype, select(&[19, 3, 1][..]), any::<bool>(), seed());

    let tiny = Spec::tiny(family.name);
    let recipe = move |(sizes, options)| {
        let (layers, kv_heads, group, d_head, d_model, d_mlp, vocab) = sizes;
        let (activation, dtype, window, variant, seed) = options;
        let heads = kv_heads * group;
        let sized = Spec { layers, heads, kv_heads, d_head, d_model, d_mlp, vocab, ..tiny };
        Recipe::Drawn(Spec { activation, dtype, window, variant, seed, ..sized }.within_family())
    };
    (sizes, options).prop_map(recipe).boxed()
}

/// A seed for a [`Random`], for weights and vectors whose values do not matter. No seed is simpler
/// than another, so it does not shrink.
pub fn seed() -> BoxedStrategy<u64> {
    (0..1_u64 << 16).no_shrink().boxed()
}

/// A choice among things that are not known yet, as a share of their number in 1,024ths. It shrinks
/// to the first.
#[derive(Clone, Copy, Debug)]
pub struct Pick(usize);

const PICKS: usize = 1024;

pub fn pick() -> BoxedStrategy<Pick> {
    (0..PICKS).prop_map(Pick).boxed()
}

impl Pick {
    pub fn below(self, bound: usize) -> usize {
        self.0 * bound / PICKS
    }

    pub fn of<T: Copy>(self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// A prompt for any model. It shrinks to fewer tokens, and to token 0.
#[derive(Clone, Debug)]
pub struct Tokens(Vec<u32>);

/// No tiny vocabulary is larger.
const IDS: u32 = 100;

pub fn tokens(lengths: RangeInclusive<usize>) -> BoxedStrategy<Tokens> {
    vec(0..IDS, lengths).prop_map(Tokens).boxed()
}

impl Tokens {
    pub fn fitted_to(&self, model: &Model) -> Vec<u32> {
        self.0.iter().map(|id| id % model.dims().vocab as u32).collect()
    }
}

/// Two prompts of one length that share a prefix, as a clean and a corrupt one do.
#[derive(Clone, Debug)]
pub struct Prompts(Tokens, Tokens);

const LONGEST: usize = 35;

pub fn prompts() -> BoxedStrategy<Prompts> {
    // The shortest prompts take other paths through the kernels, so they are drawn more often.
    let columns = |longest| vec((0..IDS, 0..IDS), 1..=longest);
    let columns = prop_oneof![1 => columns(3), 2 => columns(LONGEST)];
    let prompts = |(columns, shared): (Vec<(u32, u32)>, Pick)| {
        let (first, mut second): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        let shared = shared.below(first.len());
        second[..shared].copy_from_slice(&first[..shared]);
        Prompts(Tokens(first), Tokens(second))
    };
    (columns, pick()).prop_map(prompts).boxed()
}

impl Prompts {
    pub fn traced_by(&self, model: &Model) -> [Trace; 2] {
        [&self.0, &self.1].map(|tokens| model.trace(&tokens.fitted_to(model)).unwrap())
    }
}

/// Up to four interventions for any model and prompt. They shrink to fewer, at earlier sites, on the
/// whole of a site, and to zeroing.
#[derive(Clone, Debug)]
pub struct Changes(Vec<Sketch>);

#[derive(Clone, Debug)]
struct Sketch {
    action: Action,
    kind: Pick,
    layer: Pick,
    part: Option<Pick>,
    positions: Option<Vec<isize>>,
    /// Whether the vector is as wide as the part, and not as the whole site.
    is_narrow: bool,
    seed: u64,
}

pub fn changes() -> BoxedStrategy<Changes> {
    use Action::*;
    let action = select(&[Zero, Patch, Add, Replace, Closure][..]);
    let position = -LONGEST.cast_signed()..LONGEST.cast_signed();
    let positions = prop_oneof![1 => Just(vec![-1]), 2 => vec(position, 1..=2)];
    let place = (pick(), pick(), option::weighted(0.67, pick()), option::weighted(0.75, positions));
    let sketch = |(action, (kind, layer, part, positions), is_narrow, seed)| Sketch {
        action,
        kind,
        layer,
        part,
        positions,
        is_narrow,
        seed,
    };
    vec((action, place, any::<bool>(), seed()).prop_map(sketch), 0..=4).prop_map(Changes).boxed()
}

impl Changes {
    /// The changes to a prompt of the donor's model and length.
    pub fn fitted_to(&self, donor: &Trace) -> Vec<Change> {
        self.0.iter().map(|sketch| sketch.fitted_to(donor)).collect()
    }
}

impl Sketch {
    /// The kind is chosen before the layer, so that it stays the same as the model loses layers.
    fn site_in(&self, model: &Model) -> Site {
        let mut sites = model.all_sites();
        let mut kinds: Vec<_> = sites.iter().map(|site| site.kind()).collect();
        kinds.sort();
        kinds.dedup();
        sites.retain(|site| site.kind() == self.kind.of(&kinds));
        self.layer.of(&sites)
    }

    fn fitted_to(&self, donor: &Trace) -> Change {
        let (dims, len) = (donor.model().dims(), donor.tokens().len());
        let site = self.site_in(donor.model());
        let width = donor.activations(site).unwrap().width();
        let (part, parts) = match self.part.zip(site.members(dims)) {
            Some((part, parts)) => (Some(part.below(parts)), parts),
            None => (None, 1),
        };
        let vector_width = match self.is_narrow {
            _ if site.kind().has_keys() => len,
            true => width / parts,
            false => width,
        };
        // A position keeps its sign, since a negative one counts from the end.
        let within = |&position: &isize| match position {
            0.. => position % len.cast_signed(),
            _ => (position + 1) % len.cast_signed() - 1,
        };
        let positions = self.positions.as_ref().map(|list| list.iter().map(within).collect());
        let vector = Random::new(self.seed).floats(vector_width, 0.5);
        Change { site, part, positions, action: self.action, vector }
    }
}
