//! A delay shows in the stage that it belongs to.

use kerolox::internals::model::LatencyReport;
use kerolox::internals::wire::request::LATENCY;

use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request};
use crate::support::simulation::{SimulatedLink, Simulation};

/// The stages that took over half a second in the last ten.
fn slow_stages(simulation: &Simulation, link: &mut SimulatedLink) -> Vec<String> {
    simulation.advance(3 * SECOND);
    let report: LatencyReport = link.ok(&Request::new(LATENCY).with("windowSeconds", 10)).json().unwrap();
    simulation.advance(10 * SECOND);
    report
        .stages
        .iter()
        .filter(|it| it.max_us > 500_000)
        .map(|it| format!("{} {}", it.request, it.stage))
        .collect()
}

#[test]
fn each_kind_of_stall_is_traced_to_its_stage() {
    let (simulation, mut link) = with_topic();
    let stall = |links: &mut [&mut SimulatedLink], request: &Request| {
        simulation.disk().set_faults(|faults| faults.stalled = true);
        for link in links.iter_mut() {
            link.write(&request.encode());
            simulation.advance(SECOND);
        }
        simulation.disk().set_faults(|faults| faults.stalled = false);
        links.iter_mut().for_each(|link| assert_eq!(link.read().unwrap().header.code, 0));
    };
    fill(&mut link, 0, 0..100);
    assert_eq!(slow_stages(&simulation, &mut link), [""; 0]);

    stall(&mut [&mut link, &mut simulation.connect()], &Request::send("t", 0, "m"));
    assert_eq!(slow_stages(&simulation, &mut link), ["send seal", "send write", "send total"]);
    stall(&mut [&mut link], &Request::pull("t", 0, 0));
    assert_eq!(slow_stages(&simulation, &mut link), ["pull disk", "pull total"]);

    link.call(&Request::pull("t", 1, 0).held());
    assert_eq!(slow_stages(&simulation, &mut link), ["pull held"]);
    link.pipe().is_reading = false;
    link.write(&Request::send("t", 0, "m").encode());
    simulation.advance(SECOND);
    link.pipe().is_reading = true;
    link.read();
    assert_eq!(slow_stages(&simulation, &mut link), ["send answer", "send total"]);
}
