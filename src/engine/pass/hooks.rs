//! Hands a site's rows to the batch's hook, and takes back what it makes of them.

use super::{rows::Rows, state::Pass};
use crate::{Site, engine::run::Activations, error::ensure};

impl Pass<'_> {
    /// Calls the hook under each name that it has for a finished site.
    pub fn call_hook(&mut self, rows: &mut Rows) {
        let plan = self.plan;
        let Some(hook) = plan.runs[0].hook.filter(|_| plan.is_hooked(rows.site)) else { return };
        for name in hook.names_of(rows.site, plan.dims) {
            // A read of one layer's output comes before a hook on the next one's input.
            let turn = name.place_in_pass(plan.dims);
            self.read_some(rows, |read| read.site.place_in_pass(plan.dims) < turn);
            let of_run = |run| rows.table(run, plan.span(run));
            let mut tables: Vec<_> = (0..plan.runs.len()).map(of_run).collect();
            self.show_to_hook(name, &mut tables);
            // The plan has every row of a hooked site as changed, so each has a place in the matrix.
            let Rows { matrix, slots, .. } = rows;
            matrix.for_each_row(|row, values| {
                let slot = plan.slots[slots[row]];
                values
                    .copy_from_slice(&tables[slot.run][slot.position - plan.span(slot.run).start]);
            });
        }
    }

    /// Steps return no errors, so the hook's is kept for the end of the layer. Until then the pass
    /// goes on with zeros.
    pub fn show_to_hook(&mut self, site: Site, tables: &mut Vec<Activations>) {
        let Some(hook) = self.plan.runs[0].hook.filter(|_| self.failure.is_none()) else { return };
        let shapes: Vec<_> =
            tables.iter().map(|table| (table.positions(), table.width())).collect();
        let called = (hook.function)(site, tables).and_then(|()| {
            let found = tables.iter().map(|table| (table.positions(), table.width()));
            ensure!(found.eq(shapes.iter().copied()), "the hook at {site} changed a table's shape");
            Ok(())
        });
        if let Err(error) = called {
            self.failure = Some(error);
            *tables = shapes.iter().map(|&(rows, width)| Activations::zeros(rows, width)).collect();
        }
    }
}
