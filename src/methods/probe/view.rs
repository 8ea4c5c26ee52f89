//! Probes' accuracy by layer.

use crate::{analysis::probe::Probes, methods::prelude::*};

impl View {
    /// Draws the accuracy of probes for `label` by layer, beside the control task's and that of the
    /// commonest label, and adds the figures `accuracy`, `control` and `majority` with their errors.
    ///
    /// # Errors
    /// If the probes' lists differ in length.
    pub fn probes(&mut self, label: &str, probes: &Probes) -> Result<()> {
        let majority = vec![probes.majority; probes.accuracy.len()];
        let series =
            [("accuracy", &probes.accuracy), ("control", &probes.control), ("majority", &majority)];
        let mut figures = Figures::new().axis("layer", 0..probes.accuracy.len());
        for (name, shares) in series {
            let error = if name == "accuracy" { "error".into() } else { format!("{name}_error") };
            figures = (figures.value(name, shares.iter().copied())?)
                .value(&error, shares.iter().map(|&share| probes.error_of(share)))?;
        }
        let title = format!("Accuracy on {label} at each layer's input, and at the last's output");
        self.lines(title, &figures, &series.map(|(name, _)| name))?;
        self.add_figures(figures);
        Ok(())
    }
}
