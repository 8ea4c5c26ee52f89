//! Any name of a site, and any list of positions.
#![no_main]

use std::sync::LazyLock;

use residuum::{At, Example, Experiment, Metric, Model, Run, Site, SiteKind, Source, Target};
use residuum_fuzz::common::Spec;

static MODEL: LazyLock<Model> = LazyLock::new(|| Spec::tiny("gpt_neox").model());

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(site) = text.parse::<Site>() {
        assert_eq!(site.to_string(), text);
        assert_eq!(MODEL.run(Run::new(&[1]).read(site)).is_ok(), MODEL.sites().contains(&site));
    }
    if let Ok(at) = text.parse::<At>() {
        let (task, target) =
            ([Example::new([1, 2, 3])], Target::new(SiteKind::Z.at(2)).at(at.clone()));
        let experiment = Experiment::new(&MODEL, &task).source(Source::Zero);
        drop(experiment.metric(Metric::Loss(at)).measure(&[vec![target]]));
    }
});
