//! Estimates at the embeddings, and under frozen targets.

use residuum::{
    Example, Experiment, Model,
    SiteKind::*,
    Source, Target,
    analysis::estimate,
    experiments::{Columns, GridLayout},
};

fn model_and_task() -> (Model, [Example; 1]) {
    let example = Example::new([5, 17, 42, 8, 9]).corrupt([6, 18, 40, 3, 9]).answer([1]).foil([2]);
    (Model::load("tests/reference/tiny/gpt2-relu").unwrap(), [example])
}

#[test]
fn integrated_gradients_at_the_embeddings_converge_to_the_exact_effect() {
    let (model, task) = model_and_task();
    let experiment = Experiment::new(&model, &task);
    let cells = [Embed, PosEmbed, ResidPre].map(|kind| vec![Target::new(kind.at(0))]);
    let exact: Vec<_> = experiment.measure(&cells).unwrap().effects().collect();
    assert!((exact[0] + 2.835).abs() < 1e-3, "{exact:?}");

    let errors = [8, 64, 512].map(|steps| {
        let effects: Vec<_> = estimate(&experiment, &cells, steps).unwrap().effects().collect();
        // Both prompts have the same positions, so all of the change comes through the tokens.
        assert_eq!(effects[1], 0.0);
        assert!((effects[0] - effects[2]).abs() < 1e-4, "{effects:?}");
        (effects[0] - exact[0]).abs()
    });
    assert!(errors[2] < errors[1] && errors[1] < errors[0] && errors[2] < 0.01, "{errors:?}");
}

#[test]
fn the_position_embedding_gets_the_gradient_of_every_step() {
    let (model, task) = model_and_task();
    let experiment = Experiment::new(&model, &task);
    let vector: Vec<f32> =
        (0..model.dims().d_model).map(|index| (index % 5) as f32 / 10.0).collect();
    let cells = [PosEmbed, ResidPre].map(|kind| vec![Target::new(kind.at(0)).steer(&vector[..])]);
    let effects: Vec<_> = estimate(&experiment, &cells, 16).unwrap().effects().collect();
    assert!(effects[1].abs() > 0.01 && (effects[0] - effects[1]).abs() < 1e-4, "{effects:?}");
}

#[test]
fn no_estimated_effect_passes_through_a_frozen_target() {
    let (model, task) = model_and_task();
    let experiment = Experiment::new(&model, &task);
    let head = Target::new(Z.at(0)).head(1);
    let blocked = vec![head.clone(), Target::new(ResidPre.at(1)).freeze()];
    let cells = [vec![head], blocked];
    assert_eq!(experiment.measure(&cells).unwrap().effects().last(), Some(0.0));
    for steps in [1, 4] {
        let effects: Vec<_> = estimate(&experiment, &cells, steps).unwrap().effects().collect();
        assert!(effects[0].abs() > 1e-3 && effects[1] == 0.0, "{effects:?}");
    }
}

#[test]
fn with_one_path_frozen_a_small_change_is_estimated_as_it_is_measured() {
    let (model, task) = model_and_task();
    let experiment = Experiment::new(&model, &task);
    let vector: Vec<f32> =
        (0..model.dims().d_model).map(|index| (index % 5) as f32 / 1e3).collect();
    let nudge = Target::new(AttnOut.at(0)).steer(vector);
    let cells = [vec![nudge.clone()], vec![nudge, Target::new(MlpOut.at(0)).freeze()]];
    let exact: Vec<_> = experiment.measure(&cells).unwrap().effects().collect();
    let estimated: Vec<_> = estimate(&experiment, &cells, 1).unwrap().effects().collect();
    let through_mlp = (exact[0] - exact[1]).abs();
    assert!((estimated[1] - exact[1]).abs() < through_mlp / 20.0, "{estimated:?} {exact:?}");
}

#[test]
fn neurons_that_are_estimated_a_layer_at_a_time_get_what_each_gets_in_a_cell_of_its_own() {
    let (model, task) = model_and_task();
    for source in [Source::Corrupt, Source::Zero, Source::Mean] {
        let experiment = Experiment::new(&model, &task).source(source);
        let layout = GridLayout::neurons().at("each:1,-1".parse::<Columns>().unwrap());
        let cells = experiment.grid(&layout).unwrap().cells;
        // A second target, which changes nothing, keeps a cell from being taken with its layer.
        let idle = [Target::new(Z.at(0)).scale(1.0)];
        let apart: Vec<_> = cells.iter().map(|cell| [cell, &idle[..]].concat()).collect();
        let [together, apart] = [&cells, &apart]
            .map(|cells| Vec::from_iter(estimate(&experiment, cells, 1).unwrap().effects()));
        assert!(together.iter().any(|effect| effect.abs() > 1e-2));
        crate::assert_near(&together, &apart, 1e-7);
    }
}
