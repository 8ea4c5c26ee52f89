//! Path patching from and to MLPs, against two full passes for each cell.

use residuum::{
    Activations, At, Example, Experiment, Intervention as I, Model, Run, Site,
    SiteKind::*,
    analysis::{PathPatching, Senders, paths},
};

use crate::{assert_figure, logit_diff, logits, model, task};

/// A site, or one head of it.
type End = (Site, Option<usize>);

fn patch((site, head): End, values: &Activations) -> I<'_> {
    match head {
        Some(head) => I::patch(site, values).head(head),
        None => I::patch(site, values),
    }
}

/// The definition: freeze, patch the sender, and give the receivers what they then get.
fn by_hand(model: &Model, example: &Example, sender: End, receivers: &[End], direct: bool) -> f64 {
    let clean = model.trace(&example.clean).unwrap();
    let corrupt = model.trace(example.corrupt.as_ref().unwrap()).unwrap();
    let kinds = if direct { &[Z, MlpOut][..] } else { &[Z] };
    let frozen = (0..3).flat_map(|layer| kinds.iter().map(move |kind| kind.at(layer)));
    let first = Run::new(&example.clean)
        .with_all(frozen.map(|site| I::patch(site, clean.activations(site).unwrap())))
        .with(patch(sender, corrupt.activations(sender.0).unwrap()))
        .read_all(receivers.iter().map(|&(site, _)| site));
    let received = model.run(first).unwrap();
    let second = receivers.iter().zip(received.reads()).map(|(&end, values)| {
        if end.0.kind() != Final {
            return patch(end, values);
        }
        let old = clean.activations(end.0).unwrap().as_slice();
        let change = values.as_slice().iter().zip(old).map(|(new, old)| new - old);
        I::add_each(end.0, Activations::new(change.collect(), values.width()).unwrap())
    });
    logit_diff(example, &logits(model, &example.clean, second.collect()))
}

#[test]
fn every_mix_of_senders_and_receivers_is_its_definition() {
    let (mlp, logits) = (|layer| (MlpIn.at(layer), None), (Final.at(0), None));
    let value = (V.at(2), Some(0));
    for family in ["gpt2", "gpt_neox", "olmo2"] {
        let model = model(family);
        let task = task(&model, 2);
        let experiment = Experiment::new(&model, &task);
        for (to, receivers, direct) in [
            ("logits", vec![logits], false),
            ("logits", vec![logits], true),
            ("mlp:1", vec![mlp(1)], false),
            ("mlp:1..", vec![mlp(1), mlp(2)], true),
            ("mlp:1 v:2.0", vec![mlp(1), value], false),
            ("q:2", vec![(Q.at(2), None)], false),
            ("logits v:2.0 mlp:2", vec![value, logits], false),
            ("logits mlp:2", vec![mlp(2), logits], true),
        ] {
            let patching = PathPatching::new(to.split(' ').map(|text| text.parse().unwrap()));
            let patching = patching.direct(direct);
            let of_heads = paths(&experiment, patching.clone(), At::All).unwrap();
            let of_mlps = paths(&experiment, patching.from(Senders::Mlps), At::All).unwrap();
            for layer in 0..3 {
                for (found, sender) in [
                    (of_heads.get(&[layer, 1]), (Z.at(layer), Some(1))),
                    (of_mlps.get(&[layer]), (MlpOut.at(layer), None)),
                ] {
                    let expected = |own| by_hand(&model, own, sender, &receivers, direct);
                    assert_figure(found.unwrap(), task.iter().map(expected));
                }
            }
            assert_ne!(of_mlps.get(&[0]), Some(&of_mlps.measurements.baseline), "{family}, {to}");
        }
    }
}

#[test]
fn a_path_into_a_gated_head_takes_the_gate_as_its_edge_does() {
    use residuum::analysis::circuit::{Circuit, Level};

    let model = model("qwen3_5_text");
    let task = task(&model, 1);
    let experiment = Experiment::new(&model, &task);
    for (receiver, edge) in [("q:1.0", "a0.h1->a1.h0<q>"), ("v:2.0", "a0.h1->a2.h0<v>")] {
        let patching = PathPatching::new([receiver.parse().unwrap()]).direct(true);
        let found = paths(&experiment, patching, At::All).unwrap().get(&[0, 1]).unwrap().mean;
        let all = Circuit::whole(&model, Level::Edges).unwrap();
        let others = all.members().map(|(name, _)| name).filter(|name| name != edge);
        let expected = Circuit::of_edges(&model, others).unwrap().measure(&experiment).unwrap();
        assert!((found - expected.cells[0].mean).abs() < 1e-5, "{edge}");
        assert!((found - expected.baseline.mean).abs() > 1e-4, "{edge}");
    }
}
