//! `doctor`.

use super::{Context, Outcome};
use crate::admin::doctor;
use crate::admin::findings::Level;
use crate::storage::{self, OpenMode, identity};

pub async fn run(Context { config, output }: Context) -> Outcome {
    // An error of these two calls is already reported in the findings.
    let (config, mismatch) = match storage::open_database(&config, OpenMode::AllowUninstalled).await {
        Ok((db, plan)) => {
            let mismatch = identity::find_mismatch(&db, &plan).await.ok().flatten();
            (plan.config, mismatch)
        }
        Err(_) => (config, None),
    };
    let mut findings = doctor::run_checks(&config).await;
    if let Some(mismatch) = &mismatch {
        let fix = "correct orders.table and orders.id, or database.url (DATABASE_URL), or accept the change";
        findings.add(Level::Problem, "mapping", mismatch.to_string(), fix);
    }
    let has_no_problem = output.print_findings(&findings)?;
    mismatch.map_or(Ok(has_no_problem), |mismatch| Err(mismatch.into()))
}
