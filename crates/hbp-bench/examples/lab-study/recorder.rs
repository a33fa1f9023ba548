//! The rows of the patched Xen: declared captures, with their stream being consumed.

use hbp::{Fields, Gpa, Guest, Result};
use hbp_bench::Workload::ExecBp;
use hbp_bench::{Monitor, Study, Tally};
use tokio::task::JoinHandle;

use crate::GUEST;

/// Draining shows only in the mean, since it falls on one hit in hundreds.
pub(crate) async fn measure(study: &mut Study) -> Result<()> {
    for (name, fields, samples) in [
        ("recorded", Fields::new(), 100_000),
        ("recorded-process", Fields::new().process(), 10_000),
    ] {
        study.set_samples(samples)?;
        study
            .monitor(
                &mut Recorder {
                    name,
                    fields,
                    attached: None,
                },
                &[ExecBp],
            )
            .await?;
    }
    Ok(())
}

/// Its hits are the values that came out of the stream, so the study notices any loss.
struct Recorder {
    name: &'static str,
    fields: Fields,
    attached: Option<(Guest, JoinHandle<u64>)>,
}

impl Monitor for Recorder {
    fn names(&self) -> (String, String) {
        (self.name.into(), "auto".into())
    }

    async fn arm(&mut self, site: Gpa) -> Result<()> {
        let guest = hbp::attach(GUEST).await?;
        let mut records = guest.breakpoint(site).record(self.fields.clone()).await?;
        let consumer = tokio::spawn(async move {
            let mut values = 0;
            while let Some(record) = records.next().await {
                values += u64::from(record.is_ok());
            }
            values
        });
        self.attached = Some((guest, consumer));
        Ok(())
    }

    async fn disarm(&mut self) -> Result<Tally> {
        let (guest, consumer) = self.attached.take().expect("it is armed");
        let events = guest.stats().await.events;
        guest.detach().await?;
        Ok(Tally::new(consumer.await.expect("it only counts"), events))
    }
}
