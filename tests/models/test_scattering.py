import jax
import numpy as np
from scipy import ndimage

import jaxdp
from jaxdp.models.scattering import wavelets


def test_scattering_matches_scipys_filters():
    def strengths(plane, scale):
        filters = np.moveaxis(wavelets(scale), -1, 0)
        return [
            abs(ndimage.correlate(plane, one, mode="mirror"))[:: 2**scale, :: 2**scale]
            for one in filters
        ]

    def cells(plane, stride):
        for _ in range(2):
            centres = np.arange(0, len(plane), stride) + (stride - 1) / 2
            bells = [
                np.exp(-(((np.arange(len(plane)) - centre) / (0.4 * stride)) ** 2) / 2)
                for centre in centres
            ]
            plane = np.array([np.average(plane, 0, bell) for bell in bells]).T
        return plane

    images, expected = np.random.default_rng(0).random((2, 18, 21, 2)), []
    for plane in np.moveaxis(images[1], -1, 0):
        fine = strengths(plane, 0)
        coarse = [one for source in (plane, *fine) for one in strengths(source, 1)]
        expected += [cells(one, 4) for one in (plane, *fine)] + [cells(one, 2) for one in coarse]
    np.testing.assert_allclose(
        jax.jit(jaxdp.scatter)(images)[1], np.stack(expected, -1), rtol=1e-3, atol=1e-6
    )


def test_each_wavelet_ignores_brightness_and_answers_its_own_direction():
    spectra = abs(np.fft.fft2(wavelets(1), (256, 256), (0, 1)))
    down, across = np.fft.fftfreq(256)[np.array(np.divmod(spectra.reshape(-1, 8).argmax(0), 256))]
    np.testing.assert_allclose(spectra[0, 0], 0, atol=1e-12)
    np.testing.assert_allclose(np.arctan2(across, down), np.pi * np.arange(8) / 8, atol=0.03)
    np.testing.assert_allclose(2 * np.pi * np.hypot(down, across), 3 * np.pi / 8, rtol=0.1)
