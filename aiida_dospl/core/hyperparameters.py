"""The default model's adjustable constants. A model stores those that it was fitted with.

The definitions of a bond and of a surface atom, in ``structures``, count as equations: see :data:`METHOD_VERSION`.

"Cross-validated" means chosen by the error on chemical systems of the library that the fit had not seen.
"""

# ruff: noqa: RUF009

from dataclasses import dataclass, field, replace
from typing import Any

METHOD_VERSION = 2
"""Raised whenever the equations change. A model of another version is fitted again before it predicts."""


def _table(**entries: Any) -> Any:
    return field(default_factory=entries.copy)


@dataclass(frozen=True)
class Hyperparameters:
    """The constants, in the order of the model's steps. A triple is for s, p and d unless it says otherwise."""

    # The Hamiltonian

    screening: tuple[float, ...] = (0.3485, 0.05303, 0.010714)
    """Andersen and Jepsen's alpha, for which the structure constants vanish beyond the third shell of neighbours."""
    typical_radius: float = 1.41
    """A: the Wigner-Seitz radius of copper, at which the textbook's widths and centres are given."""
    band_widths: tuple[float, ...] = (2.2, 2.1, 0.13)
    """eV: the LMTO width parameters Delta of a late 3d metal."""
    band_width_powers: tuple[float, ...] = (2, 2, 5)
    """They fall with these powers of the radius: as for free electrons, and by Heine's law."""
    hopping_sizes: tuple[float, ...] = (-4, 2, 1, -1.5, 2, -1, 1, 1, -1, 1, 0.5, 0.5)
    """The unit of each two-centre correction: about the size of the structure constant that it corrects."""
    second_shell: tuple[float, float] = (1.45, 1.7)
    """Bond lengths: second neighbours fade out between the second and the third shell of fcc."""
    field_power: float = 5.0
    """A neighbour's crystal field falls with this power of the distance, as its fourth multipole does."""
    projection_tilt: tuple[float, float] = (-2.0, 5.0)
    """eV: the middle and the width of a late d band, over which the share of an orbital that a DFT code sees rises."""

    # Self-consistency

    coulomb: float = 5.0
    """eV per electron, by which a site's levels rise; cross-validated."""
    cell_coulomb: float = 40.0
    """eV per electron and atom, for the whole cell: so large that the count sets the Fermi level; cross-validated."""
    d_coulomb: float = 2.5
    """eV per d electron, by which the d level rises further; cross-validated."""
    occupation_smearing: float = 0.15
    """eV: the standard deviation of the Gaussian in the occupations, as in the library."""
    least_field_norm: float = 0.02
    """Added to a crystal field's squared norm, so that a field which symmetry forbids splits no orbitals."""
    starting_moments: dict[str, float] = _table(Cr=1.0, Mn=2.8, Fe=2.5, Co=1.7, Ni=0.65)
    """Bohr magnetons: a little over each magnet's own, as in the library. A cell without these metals has no spin."""
    longest_step: float = 0.6
    """eV: a potential moves no further at once, as spectra are not linear in it beyond the width of their peaks."""
    most_stoner_gain: float = 0.7
    """Newton steps assume no more than this of I times the susceptibility, which is 1 at the onset of magnetism."""
    level_tolerances: tuple[float, float] = (0.03, 0.02)
    """eV: the last step on the coarse and on the dense mesh. It is still taken, which leaves about a fifth of it."""
    level_steps: tuple[int, int] = (25, 8)
    """The most steps on each; most cells need three and one."""
    worst_step: float = 1.0
    """eV: levels whose last step is longer than this are no answer, and are refused."""

    # Solvers

    symmetry_tolerance: float = 0.02
    """A: atoms that are this near to symmetry are taken to have it, which moves no level by 0.01 eV."""
    mesh_length: tuple[float, float, float] = (20.0, 3.6, 33.0)
    """The k-mesh stands for a supercell of a (1 + b / sqrt(atoms)) A, and at least c A, for an error of about 1%."""
    mesh_densities: dict[str, float] = _table(coarse=0.4, medium=0.7, dense=1.0)
    """Factors on that length: for the first steps and for slopes, for random alloys, and for results."""
    mean_value_length: float = 0.8
    """A further factor for a mesh through the mean-value point, which does more with its points."""
    sampling_error: float = 0.1
    """The relative error of a large, nearly ordered cell whose mesh is far too coarse for its sharp peaks."""
    mesh_shortfalls: tuple[float, float] = (0.2, 0.7)
    """The shares of the length that its mesh lacks, at which that error starts and at which it is reached."""
    exact_atoms: int = 600
    """Larger primitive cells go to the Chebyshev solver, which is the quicker from there."""
    least_period: float = 18.0
    """A: it repeats a cell to at least this length, as it has only two k-points along each axis."""
    probes: tuple[int, int] = (16, 64)
    """Its colours in the first steps and in the last. Its noise falls as the root of their number."""
    probed_atoms: int = 80_000
    """The last step has at least this product of colours and atoms, so that an element's mean curve is good to 2%."""
    probe_tolerances: tuple[float, float] = (0.06, 0.15)
    """eV: its last step with each number of colours. The second is the noise that the first leaves."""
    probe_steps: tuple[int, int] = (10, 3)
    """The most steps with each."""
    chebyshev_resolutions: tuple[float, float] = (0.3, 0.13)
    """eV: the finest Gaussian that it resolves in those steps; the last is below the library's smearing."""
    probing_noise: tuple[float, float] = (0.7, 0.25)
    """With one colour: the relative error of an atom's curve, and that of its band centre in eV; measured."""
    image_length: float = 5.0
    """A: a periodic image at this distance would add as much noise, which falls as the volume between; measured."""
    least_hopping: float = 0.04
    """It drops blocks of S + S O S with a smaller norm, those past the fourth shell; that changes curves by 0.2%."""
    most_atoms: int = 12_000
    """Larger cells would take over a quarter of an hour, and are answered from fragments."""
    fragments: tuple[int, float, float] = (6, 7.6, 3.7)
    """Their most number; their radius, which holds 440 atoms, and the skin of two bonds that is not used, both in
    Wigner-Seitz radii."""
    fragment_weights: dict[str, float] = _table(coordination=2, neighbours=6, strain=100)
    """Factors on an atom's features, after which a step of one changes its band centre by some 0.05 eV."""
    fragment_need: float = 0.25
    """A class of atoms earns fragments by this power of its size, so that rare corners are solved too."""
    fragment_samples: int = 32
    """The most like atoms in the fragments that are averaged for one atom, which quiets the probing noise."""
    fragment_error: tuple[float, float] = (0.06, 0.04)
    """What that adds to a curve's relative error, and to a band centre's in eV; measured against the whole."""

    # The first guess

    volumes: dict[str, float] = _table(
        Sc=24.62, Ti=17.39, V=13.45, Cr=11.77, Mn=11.45, Fe=11.34, Co=10.86, Ni=10.89, Cu=11.95, Zn=15.18, Y=32.84,
        Zr=23.38, Nb=18.14, Mo=15.79, Ru=13.76, Rh=14.04, Pd=15.31, Ag=17.85, Cd=22.63, Hf=22.53, Ta=18.29, W=16.14,
        Re=14.96, Os=14.28, Ir=14.5, Pt=15.64, Au=17.97, Al=16.48, Ga=19.0, In=27.47, Sn=28.0,
    )  # fmt: skip
    """A^3 per atom in PBE; for Ga and Sn, close-packed. Other metals have their measured volumes."""
    solute_volumes: dict[str, float] = _table(Al=14.3, Ga=15.4, In=23.2, Sn=23.6, Zn=13.8, Cd=19.9)
    """A^3 per atom of the soft metals, which shrink among transition metals."""
    volume_spreads: dict[str, float] = _table(
        functional=0.025, element=0.025, mixing=0.015, surface=0.1, lattice=0.01, arrangement=0.001, twinned=0.02,
        guess=0.06,
    )  # fmt: skip
    """A: how far a radius may differ from Vegard's law, by its cause: the functional, for all elements and for each;
    mixing, missing bonds, bcc packing, which atom sits where and a fivefold axis. Last, how far off a guess may be."""
    textbook: dict[str, tuple[float, ...]] = _table(
        group=(1, 3, 6, 8, 10, 11, 12),
        d_centre=(4.5, 2.0, 0.0, -1.2, -1.5, -2.8, -7.8),
        s_centre=(-4.0, -3.0, -2.0, -1.75, -1.5, -1.0, 3.0),
        d_width=(0.15, 0.21, 0.26, 0.19, 0.145, 0.105, 0.045),
        d_electrons=(0.1, 1.7, 4.7, 6.7, 8.65, 9.55, 9.9),
    )
    """Rough LMTO parameters of the 3d row by group, in eV; the s centre counts from the d centre."""
    textbook_rows: dict[str, tuple[float, ...]] = _table(d_width=(1.0, 1.25, 1.6), stoner=(0.85, 0.6, 0.6))
    """For the 3d, 4d and 5d rows: a factor on the width, and Stoner's I in eV."""
    textbook_sp: dict[str, float] = _table(d_centre=15, s_centre=-21.5, d_width=0.8, stoner=0.3)
    """The same for a metal without a d band, from aluminium."""
    textbook_shared: dict[str, float] = _table(
        centre_p=13.0, distortion_s=0.03, distortion_p=0.03, distortion_d=-0.005, spin_slope_centre_s=-0.85,
        spin_slope_centre_p=-0.85, spin_slope_width_d=0.04, exchange_orbital=1.8,
    )  # fmt: skip
    """Parameters that all metals start from; any other starts from zero."""

    # The fit of the band model

    trait_units: dict[str, tuple[float, float]] = _table(
        valence=(8, 4), row=(5, 1.2), electronegativity=(1.85, 0.45), sp=(0, 0.67), size=(0.44, 0.125),
        band_edge=(8, 16),
    )  # fmt: skip
    """The zero and the unit of each of an element's traits, so that they vary by about one among the metals."""
    surrounding_units: dict[str, float] = _table(
        compression=0.083, local_compression=0.083, undercoordination=0.33, second_undercoordination=0.25,
        bond_spread=0.067, strain_gradient=0.083, contrast=1.67,
    )  # fmt: skip
    """The same units for a site's surroundings: a large strain, a (100) surface, the bcc lattice."""
    feature_spreads: dict[str, float] = _table(
        constant=2, trait=0.7, element=0.3, surroundings=0.25, second_order=0.09, trait_surroundings=0.06,
        trait_second_order=0.015, element_surroundings=0.04, neighbour=0.03, pair=0.03,
    )  # fmt: skip
    """A coefficient's prior width is that of its kind of feature times that of its parameter; cross-validated."""
    parameter_spreads: dict[str, float] = _table(
        centre_s=1.5, centre_p=2, centre_d=3, width=0.1, distortion_s=0.03, distortion_p=0.02, distortion_d=0.006,
        field=0.18, field_dd=0.09, hopping=0.1, spin_slope_centre=0.15, spin_slope_width=0.02, exchange_stoner=0.1,
        exchange_orbital=0.5, electrons=0.05, projection=0.7, projection_s_d=0.08, projection_p_d=0.08,
        projection_d=0.3, projection_d_d=0.15,
    )  # fmt: skip
    """In each parameter's unit, by the longest start of its name; cross-validated."""
    refit_feature_spreads: dict[str, float] = _table(
        constant=0.7, element=0.9, surroundings=0.15, element_surroundings=0.1, pair=0.5, composition=0.6
    )
    """The same about a prior. A few runs can tell only what belongs to their own elements and compositions."""
    refit_parameter_spreads: dict[str, float] = _table(
        centre_s=0.45, centre_p=0.6, centre_d=0.5, width=0.03, distortion_s=0.009, distortion_p=0.006,
        distortion_d=0.002, field_dd2=0.03, field_dd4=0.03, field_dd2_valence=0, field_dd4_valence=0,
        spin_slope_centre=0.075, spin_slope_width=0.01, exchange_stoner=0.05, exchange_orbital=0.25, electrons=0.02,
        projection=0.4, projection_s_d=0.05, projection_p_d=0.05, projection_d=0.1, projection_d_d=0.15,
    )  # fmt: skip
    """Another code or functional changes the projection fully, and the Hamiltonian by a third of the above."""
    refit_occupation_smearing: float = 0.09
    """eV, in place of ``occupation_smearing``: most users' is narrower than the library's, or has no thermal shift.
    Magnets keep the library's, with which the exchange parameters were fitted."""
    few_runs: int = 2
    """So few runs cannot tell an error in the bands from what their mesh and smearing do to the Fermi level. Bands that
    are bent to fit it would move that of a noble metal three times as far, so the next two hold for them."""
    few_run_spreads: dict[str, float] = _table(
        centre_s=0.15, centre_p=0.2, centre_d=0.35, width=0.01, width_d=0.02, distortion_s=0.003, distortion_p=0.002,
        distortion_d=0.0015, electrons=0.005,
    )  # fmt: skip
    """In place of those in ``refit_parameter_spreads``."""
    few_run_count_noise: float = 0.02
    """Electrons per atom, in place of ``count_noise``."""
    new_metal_spread: float = 6.0
    """A factor on the widths for an element that the prior lacks, which makes them about the library's."""
    spectral_noise: float = 0.007
    """The relative error that makes a site's curves count as one observation; cross-validated."""
    outlier_misfit: float = 0.04
    """A cell with this relative misfit counts half as much as a perfect one; cross-validated."""
    potential_noise: tuple[float, ...] = (0.18, 0.05, 0.06, 0.02, 0.02)
    """eV: how far each of a site's potentials may be from self-consistent in the fit; cross-validated."""
    count_noise: float = 0.008
    """Electrons per atom: the same for a cell's count."""
    most_averaged_sites: int = 4
    """A group's potential is taken to be as sure as a mean over at most so many sites, since they err alike."""
    outlier_degrees: float = 6.0
    """The degrees of freedom of Student's t for those errors, whose tails let an odd cell count for less."""
    site_mixing: tuple[float, float, float] = (0.9, 0.7, 0.6)
    """The share that is taken of a step between a group's sites; the share of the last step that must be undone to
    count as an overshoot; and the factor on the first after one."""
    splitting_stiffness: float = 0.01
    """Holds the exchange splitting in left-out runs, since first order says nothing near the onset of magnetism."""
    most_groups: int = 8
    """A cell with more sites is fitted by element, spin and surface, as the cost grows with their square."""
    fit_window: tuple[float, float] = (-12.0, 6.0)
    """eV: the energies that nine orbitals on each atom can describe."""
    fit_step: float = 0.2
    """eV: bins are merged up to this width, as finer detail is not predictable."""
    empty_dos: float = 1e-4
    """States per eV and atom: where a run's DOS ends below this, its bands have run out."""
    fading_bands: float = 1.2
    """eV: the width of its highest band, over which its DOS is already too low, and is not fitted."""
    smearings: tuple[float, ...] = (0.04, 0.06, 0.08, 0.1, 0.12, 0.135, 0.15, 0.17, 0.2, 0.25, 0.3, 0.4, 0.55)
    """eV: the standard deviations of the Gaussians that are tried against the runs."""
    first_steps: tuple[tuple[float, ...], ...] = ((0.8, 30), (0.7, 10), (0.5, 5), (0.4, 3), (0.25, 2), (0.2, 1), (0, 1))
    """Each step's further smoothing in eV, and its damping. A broad start avoids local minima; the last is repeated."""
    refit_steps: tuple[tuple[float, ...], ...] = ((0.3, 1), (0.2, 1))
    """The same from a prior, whose slopes come from the coarse mesh and so need some smoothing to the end."""
    fit_tolerance: tuple[float, float] = (0.005, 0.4)
    """The fit ends when a step changes the curves by less than this; a refit adds this share of its misfit."""
    fit_steps: int = 12
    """The most times that the last step is repeated."""
    worst_misfit: float = 0.3
    """A band model that misses the runs by more is dropped: they are not the DOS of metals."""
    formula_runs: int = 4
    """From this many compositions without any structure, an alloy among them, regression alone is the better model."""

    # The Gaussian process

    amplitudes: tuple[float, ...] = (1, 0.3, 0.3, 0.3, 0.03, 0.03, 0.003, 0.003, 0.03, 10)
    """The expected variances of the kernel's terms, in their order, where it regresses whole spectra."""
    residual_amplitudes: tuple[float, ...] = (0.3, 0.1, 0.1, 0.3, 0.3, 0.1, 0.3, 0.1, 0.1, 0.3)
    """The same for what the band model misses, more of which belongs to one cell alone."""
    amplitude_evidence: float = 1.5
    """In tuning those, a curve weighs this much against the expected values."""
    kernel_lengths: dict[str, float] = _table(
        composition=1.14, neighbours=3.0, rough=0.2, own=0.005, undercoordination=0.4, second_undercoordination=0.4,
        strain=0.13, stacking=1.2, exposure=0.67, cell_stacking=3.3, dilute=0.05, volume=0.04,
    )  # fmt: skip
    """The change of each feature over which curves stay alike. ``dilute`` is added to a fraction under the root."""
    bulk_surface_likeness: float = 0.2
    """The correlation of an element's mean curve in bulk cells with that in slabs and particles."""
    guessed_stretch: float = 0.015
    """The share by which the bonds of a run without a structure may differ from those that its formula implies."""
    most_observations: int = 500
    """Like sites of a cell are averaged until there are no more, as the cost grows with the cube."""
    drift: dict[str, float] = _table(share=0.8, detail=0.01, region=0.09, damping=0.5, longest=0.15)
    """The share of a curve that moves with the composition; as shares of the axis, the detail that is smoothed away,
    the region that moves together and the longest move; and the damping of its estimate."""

    # Formulas

    alloy_divisions: int = 8
    """The table has the compositions in eighths, between which linear interpolation is good to about 1%."""
    alloy_atoms: tuple[int, ...] = (1, 32, 24)
    """The atoms of a quasirandom bulk cell of one, two, and more elements. One such cell is good to about 3%."""
    alloy_slab_atoms: int = 96
    """A slab has eight atoms in each plane, or four if it would then have more than this."""
    alloy_arrangements: tuple[int, ...] = (1, 3, 1)
    """The cells that are averaged for one, two, and more elements, where interpolation does the averaging."""
    alloy_steps: tuple[int, int] = (6, 1)
    """Their most steps on each mesh. A few atoms of a frustrated magnet would take many more, and change little."""
    slab_layers: int = 6
    """The thickness in close-packed planes, unless the training slabs have another."""
    lattice_rule: dict[str, float] = _table(hcp=0.75, valence=7.5, transition_metals=0.3, ferritic=0.75)
    """An alloy is hcp from this share of hcp metals. It is bcc below this many valence electrons per atom, if it has
    over this share of transition metals; or with over the last share of bcc metals, as in Fe-Ni.
    Cobalt counts among those beside iron."""
    least_bcc_valence: float = 4.2
    """Electrons per atom from which alloys of titanium and its like are bcc, as beta alloys; below, they are not."""
    austenite: dict[str, float] = _table(chromium=0.15, nickel=0.07)
    """A steel with these shares of Cr, and of Ni plus half its Mn, is fcc, as in Schaeffler's diagram."""
    regressed_share: float = 0.5
    """Between runs of random alloys, the regression of their spectra has this share in a formula. It errs about as
    much as the table does, and for other reasons."""
    formula_error: tuple[float, float] = (0.02, 0.015)
    """What a few small cells and interpolation add to a curve's relative error, and to a band centre's in eV."""

    # Error bars

    folds: int = 6
    """The parts of the training set that are left out in turn."""
    first_difficulty: dict[str, float] = _table(constant=0.005, compression=0.02, undercoordination=0.01)
    """eV^2 of error in a site's level, by its squared features, where no library has taught better."""
    first_shared_error: float = 0.3
    """The share of that which all sites of a cell have in common."""
    unknown_difficulty: float = 0.01
    """eV^2 more for an element that the prior lacks."""
    refit_share: float = 0.7
    """The share of the prior's variance that a refit keeps, where its runs explain nothing."""
    code_error: tuple[float, float] = (0.8, 1.0)
    """For an element that no run has: the relative error of a curve, and that of a band centre in eV, for each unit of
    the prior's relative misfit on the runs. Two codes differ about as much for one element as for the next."""
    usual_prior_misfit: float = 0.15
    """That misfit between two codes, for runs that cannot show it as the prior lacks their elements."""
    least_dos: float = 0.002
    """States per eV, atom and spin: the band model's error in a channel that is nearly empty."""
    calibration_runs: float = 3.0
    """The expected size of an error bar weighs as much as this many left-out runs."""
    interpolation_share: float = 0.65
    """A factor on band centres' bars that come from left-out runs, as each of those leaves a gap twice the usual."""
    one_run_factor: float = 1.25
    """A factor on the bars from a single run, whose residual is taken on trust as no other run checks it."""
    least_error: float = 0.002
    """The relative error that is left even at a training composition."""
    unseen_shift: float = 0.3
    """eV of band centre per relative error of the regression, as a few misses cannot show every way to be wrong."""
    error_shape: tuple[float, ...] = (0.55, 0.4, 0.05, 0.02)
    """The shares of a curve's variance where it is high, where it is steep, and everywhere; and the share of the axis
    over which those are smoothed."""

    def for_refit(self, runs: int, magnetic: bool) -> "Hyperparameters":
        """Those of a fit to so many runs, ``magnetic`` or not, that starts from a prior."""
        hyper = self if magnetic else replace(self, occupation_smearing=self.refit_occupation_smearing)
        if runs > self.few_runs:
            return hyper
        spreads = self.refit_parameter_spreads | self.few_run_spreads
        return replace(hyper, count_noise=self.few_run_count_noise, refit_parameter_spreads=spreads)
