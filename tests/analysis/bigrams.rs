//! The direct path.

use residuum::{
    Intervention, Model, Run, SiteKind,
    analysis::{
        bigram::{self, Counts, DirectPath, Fitting},
        perplexity,
    },
};

use crate::{
    assert_near,
    common::{Random, Spec},
    models, quiet,
};

#[test]
fn the_normed_row_is_the_model_without_its_layers_and_positions() {
    for model in models() {
        let kinds = [SiteKind::PosEmbed, SiteKind::AttnOut, SiteKind::MlpOut];
        let dropped = model.sites().into_iter().filter(|site| kinds.contains(&site.kind()));
        let exact = model.run(Run::new(&[7]).with_all(dropped.map(Intervention::zero))).unwrap();
        assert_near(
            &bigram::row(&model, 7, DirectPath::Normed).unwrap(),
            exact.logits().as_slice(),
            1e-5,
        );
    }
}

#[test]
fn the_strongest_pairs_are_the_top_of_the_whole_table() {
    let model = Spec { vocab: 700, ..Spec::tiny("gpt_neox") }.model();
    let row = |first| {
        (0..)
            .zip(bigram::row(&model, first, DirectPath::Bare).unwrap())
            .map(move |(next, x)| (first, next, x))
    };
    let mut all: Vec<_> = (0..700).flat_map(row).filter(|pair| pair.0 != pair.1).collect();
    all.sort_by(|a, b| b.2.total_cmp(&a.2));
    assert_eq!(bigram::strongest(&model, DirectPath::Bare, 9, &quiet).unwrap(), all[..9]);
}

#[test]
fn a_fit_approaches_the_bigram_entropy_as_its_rank_grows_and_opens_as_a_model() {
    let (like, mut random) = (Spec::tiny("gpt2").model(), Random::new(0));
    let step = |&token: &u32| Some((token * 7 + random.below(3) as u32 * 5) % 30);
    let text: Vec<u32> = std::iter::successors(Some(1), step).take(4000).collect();
    let corpus: Vec<_> = text.chunks(100).map(<[_]>::to_vec).collect();
    let counts = Counts::new(&corpus).unwrap();
    assert_near(&[counts.entropy()], &[3f64.ln()], 0.02);
    let [low, high] = [2, 32].map(|rank| {
        let mut settings = Fitting::default();
        (settings.rank, settings.epochs) = (rank, 400);
        bigram::fit(&like, &counts, &settings, &quiet).unwrap()
    });
    assert!(
        low.loss() > high.loss() + 0.5 && (0.0..0.05).contains(&(high.loss() - counts.entropy()))
    );

    let folder = tempfile::tempdir().unwrap();
    high.save(folder.path().join("fit"), None).unwrap();
    let model = Model::load(folder.path().join("fit")).unwrap();
    let found = bigram::compare(&model, &corpus).unwrap();
    let losses = [perplexity(&model, &corpus).unwrap().ln(), found.normed.loss, found.model.loss];
    assert_near(&losses, &[high.loss(); 3], 1e-3);
    assert_near(&[found.counts.loss], &[counts.entropy()], 1e-9);
}
