//! How much an intervention recomputes.

use residuum::{Intervention, Logits, Run, SiteKind::*};

use crate::common::{Random, Spec};

/// The rows and the queries recomputed in a model of 3 layers and 4 heads, on 10 tokens.
fn work(
    spec: &Spec,
    logits: Logits,
    edits: impl IntoIterator<Item = Intervention<'static>>,
) -> (u64, u64) {
    let model = spec.model();
    let trace = model.trace(&Random::new(1).tokens(10, spec.vocab)).unwrap();
    let edits: Vec<Intervention> = edits.into_iter().collect();
    let work = model.run(Run::resume(&trace).with_all(edits).logits(logits)).unwrap().work();
    (work.rows, work.queries)
}

#[test]
fn nothing_before_a_changes_layer_or_position_is_recomputed() {
    let head = || [Intervention::zero(Z.at(1)).head(2).at([6])];
    // One row of layer 1, and then positions 6 to 9 of layer 2.
    assert_eq!(work(&Spec::tiny("gpt2"), Logits::All, head()), (1 + 4, 4 * 4));
    // For the last logits, layer 2 needs only the key and value at 6, and the last row.
    assert_eq!(work(&Spec::tiny("gpt2"), Logits::Last, head()), (1 + 2, 4));
}

#[test]
fn a_change_to_one_heads_query_or_pattern_touches_one_head() {
    for site in [Q.at(2), Pattern.at(2)] {
        assert_eq!(
            work(&Spec::tiny("gpt2"), Logits::All, [Intervention::zero(site).head(1).at([4])]),
            (1, 1)
        );
    }
}

#[test]
fn a_change_to_a_key_touches_its_group_of_heads_within_the_window() {
    let key = || [Intervention::zero(K.at(2)).head(1).at([4])];
    assert_eq!(work(&Spec::tiny("llama"), Logits::All, key()), (6, 6 * 2));
    assert_eq!(work(&Spec { window: 3, ..Spec::tiny("mistral") }, Logits::All, key()), (3, 3 * 2));
}

#[test]
fn a_change_that_the_result_cannot_see_costs_nothing() {
    assert_eq!(
        work(&Spec::tiny("gpt2"), Logits::Last, [Intervention::zero(Z.at(2)).at([0, 8])]),
        (0, 0)
    );
}

#[test]
fn heads_that_are_overwritten_need_no_attention() {
    let edits = [
        Intervention::zero(Embed.at(0)),
        Intervention::zero(Z.at(0)),
        Intervention::zero(Z.at(1)),
        Intervention::zero(Z.at(2)),
    ];
    assert_eq!(work(&Spec::tiny("gpt2"), Logits::Last, edits), (3, 0));
}

#[test]
fn a_nan_in_a_later_value_reaches_no_earlier_position() {
    let model = Spec::tiny("llama").model();
    let tokens = Random::new(2).tokens(40, 45);
    let run = Run::new(&tokens).logits(Logits::All);
    let clean = model.run(run.clone()).unwrap();
    for site in [K.at(0), V.at(0)] {
        let spoilt = model
            .run(run.clone().with(Intervention::replace(site, vec![f32::NAN; 24]).at([21])))
            .unwrap();
        assert!(spoilt.logits().rows().take(21).eq(clean.logits().rows().take(21)));
        assert!(spoilt.logits().rows().skip(21).flatten().all(|logit| logit.is_nan()));
    }
}
