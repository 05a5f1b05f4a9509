//! Ctrl-C and SIGTERM, for commands that must finish what is in flight and say how far they came.

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub struct Interrupt(watch::Receiver<bool>);

impl Interrupt {
    /// From now on the first signal is only noted. A second ends the process.
    pub fn watch() -> anyhow::Result<Interrupt> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let (note, noted) = watch::channel(false);
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    _ = interrupt.recv() => {}
                    _ = terminate.recv() => {}
                }
                if note.send_replace(true) {
                    std::process::exit(1);
                }
            }
        });
        Ok(Interrupt(noted))
    }

    pub fn is_set(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn wait(&mut self) {
        // The sender's task never ends.
        let _ = self.0.wait_for(|&is_set| is_set).await;
    }
}
